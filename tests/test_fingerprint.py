from tests.support import output_of, python

CODE = """
    import argparse, dataclasses, datetime, enum, functools, logging, os, pathlib, re, sys
    import threading
    import numpy as np, dataprovider as dp, settings
    from dataprovider.fingerprint import fingerprint_of

    SCALE, arguments = int(sys.argv[1]), argparse.Namespace(scale=sys.argv[1], rank=sys.argv[2])

    @dataclasses.dataclass(slots=True)
    class Step:
        settings: object

        def __call__(self, batch):
            return batch in {"a", "b", "c"}

    nested = Step([Step({"augment": {"p": [SCALE]}})])
    bound = functools.partial(print, file=pathlib.Path(sys.argv[1]))
    os.environ["FACTOR"] = sys.argv[1]
    settings.scale, settings.rank, rank = SCALE, sys.argv[2], sys.argv[2]
    lock, log, Kind = threading.Lock(), logging.getLogger("job"), enum.Enum("Kind", {"A": SCALE})

    class Base:
        root = SCALE

    class Helped:
        def __init__(self):
            assert rank

        def __getitem__(self, index):
            with lock:
                return log.info(self.rank) or self.load(index)

        @functools.lru_cache
        def load(self, index):
            return index * SCALE

    class Own(dp.H5Source):
        pass

    own = Own("a.h5", "x")
    own.factor = SCALE
    for each in (
        lambda batch: [x * SCALE for x in batch],
        lambda batch: arguments.scale,
        lambda batch: settings.scale,
        settings.scaled,
        lambda batch, draw=np.random.normal: draw(SCALE),
        lambda batch: os.environ["FACTOR"],
        nested,
        bound,
        type("Child", (Base,), {})(),
        Helped(),
        Kind.A,
        slice(SCALE),
        re.compile("a" * 300 + str(SCALE)),
        datetime.date(2020, 1, SCALE),
        np.zeros((SCALE, 2 // SCALE)),
        np.zeros(2, ["i4", "u4"][SCALE - 1]),
        np.array([None, str(SCALE)], object),
        np.random.default_rng(SCALE),
        {1: 1, 2: 2} if SCALE == 1 else {2: 2, 1: 1},
        own.full_recipe(),
    ):
        print(fingerprint_of(each))
"""


def test_functions_are_equal_across_processes_only_if_their_settings_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.py").write_text(
        "def scaled(batch): return helper(batch)\ndef helper(x): return x * scale\n"
    )
    first, same, other = (
        output_of(python(CODE, *each)).splitlines() for each in [(1, 0), (1, 1), (2, 0)]
    )
    assert len(first) == 20 and first == same and not set(first) & set(other)
