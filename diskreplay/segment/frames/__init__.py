"""Columns of camera frames, which are stored with loss: a row of bytes, a *packet*, for each."""
