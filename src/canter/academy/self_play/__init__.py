"""Learning a game against past copies of oneself (docs/self-play.md)."""
