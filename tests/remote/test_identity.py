"""Two different objects are never taken for one, although their sizes and versions are equal."""

import base64
import os
import zlib
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

import dataprovider as dp
from dataprovider.catalog import scan_cache
from tests.support import everything, row_numbers
from tests.web_server import part_of

KEYS = dict(key="dummy", secret="dummy")
# How to ask a host for a file as someone: the URL, and the options.
WAYS = {
    "user": lambda host, who, file: (f"http://{who}:pw@{host}/{file}", None),
    "password": lambda host, who, file: (f"http://me:{who}@{host}/{file}", None),
    "token": lambda host, who, file: (f"http://{host}/{file}?token={who}", None),
    "signature": lambda host, who, file: (f"http://{host}/{file}?sig={who}", None),
    "beside a signature": lambda host, who, file: (f"http://{host}/{file}?st={who}&sig=a", None),
    "header": lambda host, who, file: (f"http://{host}/{file}", {"headers": {"X-Who": who}}),
    "session": lambda host, who, file: (
        f"http://{host}/{file}",
        {"client_kwargs": {"headers": {"X-Who": who}}},
    ),
    "cookie": lambda host, who, file: (f"http://{host}/{file}", {"cookies": {"who": who}}),
    "chain": lambda host, who, file: (
        f"simplecache::http://{host}/{file}",
        {"http": {"headers": {"X-Who": who}}},
    ),
}
IN_THE_URL = ["user", "password", "token", "signature", "beside a signature"]
PEOPLE = ["hunter-one", "hunter-two"]


@pytest.fixture
def server(serve, h5_bytes):
    """It sends the first person the rows 0 and 1, and the second 2 to 4, in files of one size."""
    files = [h5_bytes(2).ljust(4096, b"\0"), h5_bytes(3, start=2).ljust(4096, b"\0")]

    def answer(request):
        if urlsplit(request.path).path == "/":
            return 200, {"Content-Type": "text/html"}, b'<a href="a.h5">a</a>'
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic "))
        is_second = PEOPLE[1] in f"{request.path} {request.headers} {login}"
        return part_of(files[is_second], request)

    return serve(answer)


def source_for(server, way, who, file="a.h5", **arguments):
    url, options = WAYS[way](server.host, who, file)
    return dp.H5Source(url, "x", storage_options=options, **arguments)


@pytest.mark.parametrize("way", WAYS)
def test_the_caches_tell_them_apart_and_store_no_secret(server, tmp_path, monkeypatch, way):
    monkeypatch.setattr(scan_cache, "_WORTH_PARTS", 1)
    for _ in range(2):
        server.sent_bytes.clear()
        for who, rows in zip(PEOPLE, [[0, 1], [2, 3, 4]], strict=True):
            assert (
                row_numbers(
                    [everything(source_for(server, way, who), disk_cache=tmp_path / "kept")]
                )
                == rows
            )
    assert max(server.sent_bytes) == 1

    scans = list(Path(os.environ["XDG_CACHE_HOME"]).rglob("index/*"))
    assert len(scans) == 2
    stored = [zlib.decompress(path.read_bytes()) for path in scans]
    stored += [path.name.encode() + path.read_bytes() for path in (tmp_path / "kept").glob("*/*")]
    assert not any(b"hunter" in data for data in stored)


@pytest.mark.parametrize("way", WAYS)
def test_two_sources_and_their_recipes(server, way):
    sources = [source_for(server, way, who, class_name=number) for number, who in enumerate(PEOPLE)]
    x, class_index = everything(sources, make_class_index=True)
    assert (row_numbers([{"x": x}]), class_index.tolist()) == ([0, 1, 2, 3, 4], [0, 0, 1, 1, 1])
    recipes = [source.full_recipe() for source in sources]
    assert recipes[0] != recipes[1] and "hunter" not in repr(recipes)


@pytest.mark.parametrize("file", ["a.h5", "*.h5"])
@pytest.mark.parametrize("way", IN_THE_URL)
def test_one_list(server, way, file):
    urls = [WAYS[way](server.host, who, file)[0] for who in PEOPLE]
    with dp.DataProvider(
        dp.H5Source(urls, "x"), batch_size=9, shuffle=False, n_readers=0
    ) as provider:
        assert row_numbers(list(provider)) == [0, 1, 2, 3, 4]
        assert len(set(provider.files)) == 2 and "hunter" not in repr(provider.files)


def test_a_parallel_file_under_the_same_name_is_refused(server):
    first, second = (WAYS["signature"](server.host, who, "a.h5")[0] for who in PEOPLE)
    with pytest.raises(dp.ConfigError, match="differ only in their user or signature"):
        everything(dp.H5Source(first, {"x": "x", "y": dp.Field("x", file=second)}))


@pytest.mark.parametrize("query", ["X-Amz-Date={0}&X-Amz-Signature={0}", "sv=1&se={0}&sig={0}"])
def test_the_signature_of_a_service_can_be_renewed(server, tmp_path, query):
    urls = [f"{server.url}/a.h5?{query.format(number)}" for number in range(2)]
    for url in urls:
        server.sent_bytes.clear()
        assert row_numbers([everything(dp.H5Source(url, "x"), disk_cache=tmp_path / "kept")]) == [
            0,
            1,
        ]
    assert max(server.sent_bytes) == 1
    assert row_numbers([everything(dp.H5Source(urls, "x"))]) == [0, 1]


def test_each_folder_keeps_its_own_signature(web, h5_bytes, tmp_path):
    for number, folder in enumerate("ab"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "x.h5").write_bytes(h5_bytes(1, start=number))
    web.fault = lambda request: None if request.query == f"sv=1&sig={request.name[0]}" else 403
    urls = [f"{web.url}/{folder}/*.h5?sv=1&sig={folder}" for folder in "ab"]
    assert row_numbers([everything(dp.H5Source(urls, "x"))]) == [0, 1]


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_in_the_url_keeps_only_the_current_version(serve, h5_bytes, tmp_path, cache):
    server = serve(None)
    options = {cache: {"cache_storage": str(tmp_path / "kept")}}
    source = dp.H5Source(f"{cache}::{server.url}/a.h5", "x", storage_options=options)
    for start in (0, 5, 5):
        data = h5_bytes(1, start=start)
        server.answer = lambda request, data=data, start=start: part_of(
            data, request, {"ETag": f'"{start}"'}
        )
        server.sent_bytes.clear()
        assert row_numbers([everything(source)]) == [start]
    assert max(server.sent_bytes) == 1


def test_versions_of_an_s3_object(serve, h5_bytes, tmp_path):
    pytest.importorskip("s3fs")
    versions = {"old": h5_bytes(1, start=1), "older": h5_bytes(1, start=2), "": h5_bytes(1)}

    def answer(request):
        (version,) = parse_qs(urlsplit(request.path).query).get("versionId", [""])
        return part_of(versions[version], request)

    options = dict(KEYS, endpoint_url=serve(answer).url)
    urls = ["s3://b/a.h5", "s3://b/a.h5?versionId=old", "s3://b/a.h5?versionId=older"]
    for order in ([0, 1, 2], [2, 0, 1]):
        source = dp.H5Source([urls[number] for number in order], "x", storage_options=options)
        assert row_numbers([everything(source, disk_cache=tmp_path / "kept")]) == order


def test_s3_servers_that_the_environment_names(serve, h5_bytes, tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    for start in (0, 1):
        data = h5_bytes(1, start=start)
        monkeypatch.setenv(
            "AWS_ENDPOINT_URL", serve(lambda request, data=data: part_of(data, request)).url
        )
        source = dp.H5Source("s3://b/a.h5", "x", storage_options=KEYS)
        assert row_numbers([everything(source, disk_cache=tmp_path / "kept")]) == [start]


@pytest.mark.parametrize("failing", [("GET", "HEAD"), ("GET",)])
@pytest.mark.parametrize(
    ("code", "words"), [("ExpiredToken", "has expired"), ("InvalidToken", r"400 .*InvalidToken")]
)
def test_s3_tells_why_it_refuses_a_token(serve, h5_bytes, failing, code, words):
    pytest.importorskip("s3fs")
    data = h5_bytes(1)
    refusal = (400, {}, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())
    server = serve(lambda request: refusal if request.method in failing else part_of(data, request))
    with pytest.raises(dp.DataError, match=words):
        everything(
            dp.H5Source("s3://b/a.h5", "x", storage_options=dict(KEYS, endpoint_url=server.url))
        )
