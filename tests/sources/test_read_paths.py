"""Every read path equals h5py."""

import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dataprovider as dp
from dataprovider.formats.hdf5 import chunks as hdf5_chunks
from dataprovider.formats.hdf5.stored import stored_of
from dataprovider.samples.origins.origin import decode_origins
from tests.support import catalog_of, draws

TYPES = [
    "u1",
    "<i2",
    ">i4",
    "<u8",
    "<f2",
    ">f4",
    "<f8",
    "?",
    "<c8",
    ">c16",
    [("a", "<i2"), ("b", ">f8"), ("c", "u1", (3,))],
]
FILTERS = {
    "none": {},
    "gzip": dict(compression="gzip"),
    "lzf": dict(compression="lzf"),
    "zstd": hdf5plugin.Zstd(),
    "lz4": hdf5plugin.LZ4(),
    "blosc": hdf5plugin.Blosc(),
    "bzip2": hdf5plugin.BZip2(),
}


def read(path, field, rows=None):
    """The route, and the rows as a reader gets them."""
    source = dp.H5Source(path, {"x": field})
    (part,) = catalog_of(source).fixed.parts
    rows = range(part.n_rows) if rows is None else rows
    out = np.empty((len(rows), *part.fields["x"].shape), part.fields["x"].dtype)
    source.read_into(part, rows, {"x": out})
    (origin,) = decode_origins(part.key).values()
    if origin.dataset.offset is not None:
        return "map", out
    return stored_of(origin.dataset.original or origin.dataset).read_path, out


@given(st.data())
@settings(max_examples=draws(500))
def test_random_layouts_equal_h5py(tmp_path_factory, data):
    draw, path = data.draw, tmp_path_factory.mktemp("layout") / "data.h5"
    shape = tuple(draw(st.lists(st.integers(1, 11), min_size=1, max_size=4)))
    dtype, options, name = (
        np.dtype(draw(st.sampled_from(TYPES))),
        {},
        draw(st.sampled_from([None, *FILTERS])),
    )
    if name:
        chunks = tuple(draw(st.integers(1, length + 2)) for length in shape)
        options = dict(
            FILTERS[name],
            chunks=chunks,
            shuffle=draw(st.booleans()),
            fletcher32=draw(st.booleans()),
        )
        options["maxshape"] = tuple(draw(st.sampled_from([None, length + 2])) for length in shape)
    noise = np.random.default_rng(0).integers(
        draw(st.sampled_from([2, 256])), size=np.prod(shape) * dtype.itemsize
    )
    values = (noise % 2 if dtype.kind == "b" else noise).astype("u1").view(dtype).reshape(shape)
    written = draw(st.sampled_from([shape[0], shape[0] // 2]))
    layout = dict(
        userblock_size=draw(st.sampled_from([0, 512])),
        libver=draw(st.sampled_from(["earliest", "latest"])),
    )
    with h5py.File(path, "w", **layout) as file:
        file["odd"] = np.zeros(3, "u1")  # leaves what follows unaligned
        file.create_dataset("x", shape, dtype, fillvalue=values.ravel()[0], **options)[:written] = (
            values[:written]
        )
    with h5py.File(path) as file:
        expected = file["x"][...]

    axis = draw(st.sampled_from([0, None, *range(len(shape))]))
    expected = expected[None] if axis is None else np.moveaxis(expected, axis, 0)
    columns = None
    if expected.ndim > 1 and draw(st.booleans()):
        index = st.integers(-expected.shape[1], expected.shape[1] - 1)
        columns = draw(index | st.lists(index, min_size=1, max_size=4))
        expected = expected[:, columns]
    start = draw(st.integers(0, len(expected) - 1))
    block = range(start, draw(st.integers(start + 1, len(expected))))
    for rows in (block, np.random.default_rng(0).integers(len(expected), size=9)):
        route, got = read(path, dp.Field("x", sample_axis=axis, columns=columns), rows)
        assert got.dtype == dtype.newbyteorder("=")
        assert got.tobytes() == expected[np.asarray(rows)].astype(got.dtype).tobytes()
    if written and name != "none":
        assert route == {None: "map", "bzip2": "h5py"}.get(name, "chunks")


def test_large_plain_chunks_are_read_directly(tmp_path):
    values = np.arange(70 * 600, dtype="f4").reshape(70, 600)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(8, 256))
    route, got = read(tmp_path / "a.h5", dp.Field("x"))
    assert route == "chunks" and np.array_equal(got, values)


@pytest.mark.parametrize("band_bytes", [600, 1 << 20])
@pytest.mark.parametrize(
    ("shape", "chunks"), [((40, 32), (10, 1)), ((41, 53), (7, 3)), ((9, 5, 20), (4, 2, 2))]
)
def test_many_thin_chunks_equal_h5py(tmp_path, monkeypatch, shape, chunks, band_bytes):
    monkeypatch.setattr(hdf5_chunks, "_MAX_BAND_BYTES", band_bytes)
    values = np.arange(np.prod(shape), dtype=">i2").reshape(shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=chunks, compression="gzip")
    for axis in range(len(shape)):
        expected = np.moveaxis(values, axis, 0)
        for rows in (range(len(expected)), range(1, len(expected) - 2)):
            assert np.array_equal(
                read(tmp_path / "a.h5", dp.Field("x", sample_axis=axis), rows)[1], expected[rows]
            )


def test_thousands_of_tiny_plain_chunks_equal_h5py(tmp_path):
    values = np.arange(301 * 61 * 2, dtype="i4").reshape(301, 61, 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (301, 61), ("i4", (2,)), chunks=(3, 1))[...] = values
    route, got = read(tmp_path / "a.h5", dp.Field("x"), range(2, 301))
    assert route == "h5py" and np.array_equal(got, values[2:])


def test_a_chunk_may_skip_its_filters(tmp_path):
    values = np.arange(16, dtype="i4")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", data=values, chunks=(4,), compression="gzip", shuffle=True)
        x.id.write_direct_chunk((4,), values[4:8].tobytes(), filter_mask=0b11)
        x.id.write_direct_chunk((8,), zlib.compress(values[8:12].tobytes()), filter_mask=0b01)
    assert np.array_equal(read(tmp_path / "a.h5", dp.Field("x"))[1], values)


def test_a_checksum_before_the_compressor_is_verified(tmp_path):
    plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plist.set_chunk((5,))
    plist.set_fletcher32()
    plist.set_shuffle()
    plist.set_deflate(1)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F64LE, h5py.h5s.create_simple((20,)), plist)
        file["x"][...] = np.arange(20)
    route, got = read(tmp_path / "a.h5", dp.Field("x"))
    assert route == "chunks" and np.array_equal(got, np.arange(20))


@pytest.mark.parametrize(
    ("options", "chunk", "problem"),
    [
        (dict(compression="gzip"), zlib.compress(bytes(12)), "decodes to 12 bytes"),
        (dict(compression="gzip"), b"not deflate at all", "cannot be read"),
        (dict(fletcher32=True), bytes(16) + b"\1\2\3\4", "checksum"),
    ],
)
def test_a_damaged_chunk_is_an_error(tmp_path, options, chunk, problem):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = file.create_dataset("x", data=np.arange(16, dtype="i4"), chunks=(4,), **options)
        x.id.write_direct_chunk((4,), chunk)
    with pytest.raises(dp.DataError, match=rf"a\.h5: 'x', rows 4 to 7.*{problem}"):
        read(tmp_path / "a.h5", dp.Field("x"))


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [(301, 50), (None, 50), (301, None), (None, None)])
def test_listed_chunks_equal_h5py(tmp_path, libver, maxshape):
    values = np.arange(301 * 50).reshape(301, 50)
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=512) as file:
        options = dict(
            chunks=(2, 7), maxshape=maxshape, compression="gzip", shuffle=True, fillvalue=-1
        )
        x = file.create_dataset("x", values.shape, values.dtype, **options)
        x[:100], x[140:] = values[:100], values[140:]
        x.id.write_direct_chunk((4, 7), values[4:6, 7:14].tobytes(), filter_mask=0b11)
        expected = np.where((np.arange(301)[:, None] - 100) // 40 == 0, -1, values)
    assert np.array_equal(read(tmp_path / "a.h5", dp.Field("x"))[1], expected)
