from tests.support import output_of, python

CODE = """
    import argparse, dataclasses, functools, pathlib, sys
    from dataprovider.fingerprint import fingerprint_of
    SCALE, arguments = int(sys.argv[1]), argparse.Namespace(scale=sys.argv[1], rank=sys.argv[2])

    @dataclasses.dataclass(slots=True)
    class Step:
        settings: object
        def __call__(self, batch):
            return batch in {"a", "b", "c"}

    nested = Step([Step({"augment": {"p": [SCALE]}})])
    bound = functools.partial(print, file=pathlib.Path(sys.argv[1]))
    for each in (lambda batch: [x * SCALE for x in batch], lambda batch: arguments.scale, nested, bound):
        print(fingerprint_of(each))
"""


def test_functions_are_equal_across_processes_only_if_their_settings_are():
    first, same, other = (output_of(python(CODE, *each)).splitlines() for each in [(1, 0), (1, 1), (2, 0)])
    assert len(first) == 4 and first == same and not set(first) & set(other)
