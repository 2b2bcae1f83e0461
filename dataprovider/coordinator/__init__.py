"""The coordinator process.

It alone writes the state, so no lock is shared, and any process may be killed at any time.
"""
