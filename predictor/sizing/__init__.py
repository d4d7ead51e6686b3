"""From history or odds to a safe size: the gate, the guards and the budget."""
