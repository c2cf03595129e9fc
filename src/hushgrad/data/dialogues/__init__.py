"""Dialogue corpora: reading their turns, filling their placeholders, writing training rows."""
