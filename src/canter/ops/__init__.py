"""Pure tensor maths: returns, losses, distributions and optimizer steps."""
