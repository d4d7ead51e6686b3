"""What runs on compute nodes. It imports the standard library only, so that a hook starts fast."""
