"""Codecs between Gymnasium spaces and the arrays that networks take and give, and action masks."""
