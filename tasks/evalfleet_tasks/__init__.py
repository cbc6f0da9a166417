"""Task types: how gold values and replies are parsed, and how predictions are scored."""
