"""What the pictures have in common."""
