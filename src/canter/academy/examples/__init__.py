"""Three small games that `canter learn` trains in about a minute each (docs/academy.md)."""
