"""`FormatConformance`: the pytest class that checks a format."""

from dataprovider.testing.batches import BatchChecks
from dataprovider.testing.interface import InterfaceChecks


# pytest runs the checks of the last base first, and those of the interface name a fault best.
class FormatConformance(BatchChecks, InterfaceChecks):
    """Checks a format against `dataprovider.formats`, and its batches against NumPy.

    Subclass it under a name that starts with `Test`, and give it `write(self, path, arrays)`. That
    writes a new file with each array as a dataset of that name. Use small chunks, so that the
    checks' small arrays have several. Mend the first failure first: it says how.

    Attributes:
        source: Your subclass of `FormatSource`.
        suffix: The ending of a file's name, such as `".npz"`.
        dtypes: The types to try. Add others that the format has, such as `">f4"`, `"S5"` or
            records.
        has_groups: Whether a name such as `"a/b"` makes groups.
        has_attributes: Whether datasets have attributes. Then also give the method
            `write_attributes(self, path, name, attributes)`.
        has_text: Whether it stores arrays of `varying_type(str)`.
        has_sequences: Whether it stores arrays of `varying_type("int16")`.
        has_scalars: Whether it stores arrays without axes.
        has_chunks: Whether what `write` stores is decoded in chunks.
        has_checksums: Whether it notices flipped bytes.
        reads_urls: Whether it reads only through `access`. A server on the loopback address tries
            it.

    Example:
        class TestNpz(FormatConformance):
            source = NpzSource
            suffix = ".npz"
            reads_urls = True

            def write(self, path, arrays):
                np.savez_compressed(path, **arrays)
    """
