"""The conformance suite for a format of your own. It needs pytest."""

from dataprovider.testing.suite import FormatConformance

__all__ = ["FormatConformance"]
