"""Atari games. Nothing here imports ale-py or OpenCV until it is used."""
