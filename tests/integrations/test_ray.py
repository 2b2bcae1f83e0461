"""`provider.ray()`, on a cluster of two nodes on loopback. Only the second has CPUs."""

import textwrap

import pytest

from tests.support import output_of, python

pytestmark = [pytest.mark.needs("ray", "torch"), pytest.mark.timeout(400)]

CLUSTER = """
    import gc, itertools, os, pickle, random, signal, sys
    import numpy as np, psutil, pytest, ray, dataprovider as dp
    from ray.cluster_utils import Cluster
    from tests.support import doc_blocks, frozen, gone

    node = dict(object_store_memory=10**8, node_ip_address="127.0.0.1")
    cluster = Cluster(
        initialize_head=True, head_node_args=dict(node, num_cpus=0, include_dashboard=False)
    )
    cluster.add_node(num_cpus=3, **node)
    ray.init(address=cluster.address)
    rows = dp.ArraySource({"x": np.arange(100)}, label=np.arange(100) % 2)
"""


def run(code):
    output_of(
        python(
            textwrap.dedent(CLUSTER) + textwrap.dedent(code) + "ray.shutdown()\ncluster.shutdown()"
        )
    )


def test_the_bytes_and_states_are_those_of_a_local_run(local_ray):
    run("""
        class Noisy:
            def __len__(self):
                return 50

            def __getitem__(self, index):
                return {"x": np.arange(index % 7) + random.random()}

        def process(batch, rng, epoch):
            batch["x"][0] += epoch
            sums = np.array([np.sum(row) for row in batch["x"]], ">f8")
            return {
                "sum": sums[::-1],
                "drawn": {"all": [rng.random(), random.random(), np.random.rand()]},
            }

        def story(handle):
            seen = [*handle, handle[2], *itertools.islice(handle.generate(), 3)]
            state = handle.state_dict()
            if handle.classes and 'sampler' not in more:
                handle.set_class_weights({0: 1, 1: 5})
            seen += itertools.islice(handle.generate(), 20)
            handle.load_state_dict(state)
            assert all(array.flags.writeable for array in seen[0])
            return frozen([*seen, *handle]), state

        (store := dp.SampleStore()).add("games", {"x": np.arange(40)})
        for source, more in [
            (rows, dict(class_weights="balanced", rank=1, world_size=2)),
            (dp.DatasetSource(Noisy(), ragged="list"), dict(n_readers=0)),
            (store.source("games"), dict(max_batches=33)),
            (rows, dict(sampler=lambda rng, epoch: rng.permutation(50 + 20 * epoch % 50))),
        ]:
            local, remote = (
                dp.DataProvider(source, batch_size=8, process_function=process, **more)
                for _ in "ab"
            )
            with local, remote.ray(2) as handle:
                assert story(handle) == story(local)

        local, remote = (
            dp.DataProvider(rows, batch_size=8, process_function=process) for _ in "ab"
        )
        with local, remote:  # they share a position
            turns = [remote.ray(1).generate(), remote.generate(), remote.ray(1).torch().generate()]
            got = [next(turns[step // 3 % 3]).sum.tolist() for step in range(13)]
            assert got == [batch.sum.tolist() for batch in local]
            del turns

        exec(
            dict(doc_blocks("docs/distributed.md"))["Other machines' CPUs, through Ray"],
            ran := {"dp": dp},
        )
        assert sum(len(batch.jets) for batch in ran["batches"]) == 601
    """)


def test_deaths_errors_and_the_end_of_the_actors(local_ray):
    run("""
        def start(number):
            assert ray.is_initialized(), "not on this machine"
            os.environ["NUMBER"] = str(number)

        def process(batch):
            assert (
                ray.get_runtime_context().get_node_id() != head and os.environ["NUMBER"] in "01234"
            )
            return {"x": batch["x"], "pid": os.getpid()}

        def provider(function, **options):
            return dp.DataProvider(
                rows, batch_size=4, shuffle=False, process_function=function, **options
            )

        head, seen = ray.get_runtime_context().get_node_id(), []
        handle = provider(process, worker_init_function=start).ray(5)  # more than there is room for
        for step, (x, pid) in enumerate(handle):
            seen += x.tolist()
            if step == 5:
                os.kill(int(pid), signal.SIGKILL)
            if step == 15:
                ray.kill(
                    next(
                        each for each in handle._relay._feed._actors._actors if not each.starting
                    ).handle
                )
        assert seen == list(range(100))
        actors = [psutil.Process(pid) for pid in {int(batch.pid) for batch in handle}]
        del handle
        gc.collect()
        assert gone(actors)

        def fail(batch):
            return 1 / 0 if batch["x"][0] == 12 else batch

        def crash(batch):
            return os.kill(os.getpid(), signal.SIGKILL) if batch["x"][0] == 12 else batch

        for function, told in [
            (fail, "(?s)batch 3 of epoch 0.*in fail.*ZeroDivision"),
            (crash, "died.* batch 3 of"),
        ]:
            with provider(function).ray(2) as handle:
                seen = []
                with pytest.raises(dp.WorkerError, match=told):
                    seen.extend(batch.x[0] for batch in handle)
                assert seen == [0, 4, 8] and handle.state_dict()["batch"] == 3

        with provider(
            process, worker_init_function=lambda number: os.environ.update(NUMBER="0")
        ) as stopped:
            actor = psutil.Process(int((handle := stopped.ray(1))[0].pid))
        assert gone([actor])
        with pytest.raises(dp.WorkerError, match="No Ray actor has started"):
            provider(fail, worker_timeout=3).ray(1, resources={"absent": 1})[0]
        with pytest.raises(dp.ConfigError, match="num_cpu"):
            provider(fail).ray(1, num_cpu=1)[0]
        with pytest.raises(dp.ConfigError, match="does not take lifetime"):
            provider(fail).ray(1, lifetime="detached")
    """)


def test_under_ray_train(local_ray):
    run("""
        import ray.train.torch

        def train(folder):
            double = lambda batch: [2 * batch["x"]]
            with dp.DataProvider(
                rows, batch_size=8, world_size="auto", process_function=double
            ).ray(1) as handle:
                rank = ray.train.get_context().get_world_rank()
                np.save(f"{folder['path']}/{rank}.npy", np.hstack([x for (x,) in handle]))

        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"path": os.getcwd()},
            scaling_config=ray.train.ScalingConfig(
                num_workers=2, resources_per_worker={"CPU": 0.5}
            ),
            run_config=ray.train.RunConfig(storage_path=os.getcwd()),
        ).fit()
        assert sorted([*np.load("0.npy"), *np.load("1.npy")]) == list(range(0, 200, 2))
    """)
