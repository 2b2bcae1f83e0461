"""Parallel files pair up in order. Their names often show when that order is wrong."""

import posixpath
import re
from collections.abc import Sequence
from itertools import pairwise

from dataprovider.errors import ConfigError
from dataprovider.files.urls import plain_path

Token = int | str
Column = tuple[Token, ...]
"""What the names of some files have in one place, such as the 0, 1, 2 of `x_0`, `x_1`, `x_2`."""

_TOKEN = re.compile(r"(\d+)|([^\W\d_]+)")


def check_pairs(pairs: Sequence[tuple[str, str]], *, are_listed: bool) -> None:
    """Refuse pairs of files whose names show that they do not belong together.

    Args:
        are_listed: Whether the user has named every file. Their numbers may then be unrelated, as
            long as they are not the same numbers in another order.
    """
    if len(pairs) < 2:
        return
    _refuse_other_order(pairs)
    first_columns = _varying_columns([first for first, _ in pairs])
    second_columns = _varying_columns([second for _, second in pairs])
    agreeing = [column for column in first_columns if column in second_columns]
    if len(set(zip(*agreeing, strict=True))) == len(pairs):
        return  # What the two names share tells every pair from the others.

    for first in first_columns:
        for second in second_columns:
            if first in agreeing or second in agreeing:
                continue
            have_values_in_common = not set(first).isdisjoint(second)
            are_numbers = isinstance(first[0], int) and isinstance(second[0], int)
            if have_values_in_common or (are_numbers and not are_listed):
                if are_listed and not _are_mostly_the_same(first, second):
                    continue
                at = next(at for at in range(len(pairs)) if first[at] != second[at])
                raise ConfigError(
                    "Parallel files pair up in order, "
                    f"so {pairs[at][0]} would go with {pairs[at][1]}, but their names "
                    f"disagree: {first[at]!r} and {second[at]!r}. "
                    "Check that no file is missing, and give both in the "
                    "same order. If they do belong together, give each pair a source of its own."
                )


def _refuse_other_order(pairs: Sequence[tuple[str, str]]) -> None:
    """`sub1_run2` and `run1_sub2` have the same numbers in the same places, and yet do not belong
    together.
    """
    firsts = [_named_numbers(first) for first, _ in pairs]
    seconds = [_named_numbers(second) for _, second in pairs]
    words = sorted(set(firsts[0]).intersection(*firsts, *seconds))
    first_keys = [tuple(numbers[word] for word in words) for numbers in firsts]
    second_keys = [tuple(numbers[word] for word in words) for numbers in seconds]
    n_varying = sum(len(set(column)) > 1 for column in zip(*first_keys, strict=True))
    path_of_key = dict(zip(second_keys, (second for _, second in pairs), strict=True))
    if n_varying < 2 or len(path_of_key) < len(pairs) or path_of_key.keys() != set(first_keys):
        return
    for (first, second), key in zip(pairs, first_keys, strict=True):
        if path_of_key[key] != second:
            raise ConfigError(
                "Parallel files pair up in order, "
                f"so {first} would go with {second}, but their names disagree: it "
                f"seems to belong with {path_of_key[key]}. List both in the same order."
            )


def _named_numbers(path: str) -> dict[str, int]:
    """Return the numbers in a path that follow a word, by that word."""
    numbers = {}
    for word, number in pairwise(_tokens(posixpath.splitext(plain_path(path))[0])):
        if isinstance(word, str) and isinstance(number, int):
            numbers[word] = number
    return numbers


def _are_mostly_the_same(first: Column, second: Column) -> bool:
    """Unrelated names, such as hashes, have a few tokens in common by chance."""
    return 2 * len(set(first) & set(second)) >= len(set(first))


def _varying_columns(paths: Sequence[str]) -> list[Column]:
    """Line the names up at their ends and at their starts, and return the places in which they
    differ.
    """
    stems = [posixpath.splitext(plain_path(path))[0] for path in paths]
    tokens = [_tokens(stem) for stem in stems]
    from_end = zip(*map(reversed, tokens), strict=False)
    from_start = zip(*tokens, strict=False)
    columns: list[Column] = [*from_end, *from_start]
    # A date is 2020-01-05 in one name and 20200105 in the other.
    columns.append(tuple(int("0" + re.sub(r"\D", "", posixpath.basename(stem))) for stem in stems))
    return [column for column in dict.fromkeys(columns) if len(set(column)) > 1]


def _tokens(text: str) -> list[Token]:
    return [int(number) if number else word.casefold() for number, word in _TOKEN.findall(text)]
