"""From history or odds to a safe size: steady history, the guards and the budget."""
