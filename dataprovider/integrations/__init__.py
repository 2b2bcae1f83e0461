"""Adapters for frameworks. A module that imports its framework is imported only when it is used."""
