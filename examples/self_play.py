"""Actors add games to a store while a learner reads it."""

import multiprocessing

import numpy as np

import dataprovider as dp


def play(store, seed, games):
    rng = np.random.default_rng(seed)
    for _ in range(games):
        moves = rng.integers(1, 82, rng.integers(5, 40))
        store.add("games", [{"moves": moves, "result": float(rng.choice([-1, 1]))}])


if __name__ == "__main__":
    store = dp.SampleStore(capacity=500)
    play(store, seed=0, games=50)
    actors = [multiprocessing.Process(target=play, args=(store, seed, 400)) for seed in (1, 2)]
    with dp.DataProvider(
        store.source("games", ragged="pad", longest_first=True), batch_size=32
    ) as provider:
        for actor in actors:
            actor.start()
        for actor in (None, *actors):
            if actor:
                actor.join()
            print(f"epoch {provider.epoch}: {sum(len(batch.result) for batch in provider)} games")
