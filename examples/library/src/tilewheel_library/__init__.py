"""Operators with their full signatures, each one kernel with no wrapper."""
