"""A session gets the batches and random numbers of a bare loop, wherever it is stopped."""

import multiprocessing
import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import stepwell as sw
from stepwell.data import TFRecordDataset
from stepwell.data._iterator import END, ResumableIterator
from stepwell.data._records._parser import Parser
from tests.data.records.files import flat, numbered

pytestmark = pytest.mark.usefixtures("small_pieces")


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def noisy(batch):
    return batch | {"noise": torch.rand(1)}


def loader(data, **options):
    return DataLoader(data, batch_size=None, collate_fn=noisy, **options)


FORMS = {
    "bare": lambda data: data,
    "loader": loader,
    "workers": lambda data: loader(data, num_workers=2),
    "persistent": lambda data: loader(data, num_workers=2, persistent_workers=True),
    "wrapper": Wrapper,
}


def records(folder, **options):
    if not (folder / "a").exists():
        numbered(folder / "a", range(6))
        numbered(folder / "b.gz", range(6, 14))
    options = dict(batch_size=3, shuffle=True, shuffle_buffer=6) | options
    return TFRecordDataset([folder / "a", folder / "b.gz"], **options)


def trace(batch):
    return [batch["n"].tolist(), float(batch.get("noise", 0)), float(torch.rand(1))]


def train(folder, form, kill_after=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    data, options = FORMS[form](records(folder)), dict(epochs=2, save_steps=1, progress=False)
    with sw.Session(folder / "run", model=model, optimizer=optimizer, data=data, **options) as run:
        for count, batch in enumerate(run):
            with open(folder / "log", "a") as log:
                print(run.step, trace(batch), file=log)
            if count == kill_after:
                os.killpg(0, signal.SIGKILL)
            run.minimize(model(batch["n"].float()[:, None]).mean())


def bare_loop(folder, form):
    torch.manual_seed(0)
    torch.nn.Linear(1, 1)
    data = FORMS[form](records(folder))
    return [trace(batch) for _ in range(2) for batch in data]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("form", FORMS)
def test_kills(tmp_path, form):
    def child():
        os.setpgid(0, 0)  # so that the kill takes its workers, and nothing else
        torch.set_num_threads(1)
        train(tmp_path, form, kill_after=2)

    expected = {f"{step} {each}" for step, each in enumerate(bare_loop(tmp_path, form))}
    train(tmp_path / "unbroken", form)  # which also imports all that the children need
    codes = []
    while 0 not in codes and len(codes) < 30:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        process.kill()
        codes.append(process.exitcode)
    assert codes == [-signal.SIGKILL] * max(3, len(codes) - 1) + [0]
    for folder in (tmp_path, tmp_path / "unbroken"):
        assert set((folder / "log").read_text().splitlines()) == expected


@pytest.mark.parametrize("form", FORMS)
def test_a_resume_before_every_batch(tmp_path, form):
    expected, seen, state = bare_loop(tmp_path, form), [], None
    torch.manual_seed(0)
    torch.nn.Linear(1, 1)
    while True:
        feed = ResumableIterator(FORMS[form](records(tmp_path)), 2, resumable=True)
        if state:
            feed.load_state_dict(state)
        batch, state = feed.next(), feed.state_dict()
        feed.close()
        if batch is END:
            break
        seen.append(trace(batch))
    assert seen == expected


@pytest.mark.parametrize("form", ["bare", "workers"])
def test_a_resume_parses_only_what_is_left(tmp_path, form, monkeypatch):
    first, second = (
        ResumableIterator(FORMS[form](records(tmp_path)), 1, resumable=True) for _ in range(2)
    )
    for _ in range(3):
        first.next()
    second.load_state_dict(first.state_dict())
    first.close()
    parse = Parser.batches

    def counting(self, records, size):
        with open(tmp_path / "parsed", "a") as file:
            file.write("." * len(records.starts))
        return parse(self, records, size)

    monkeypatch.setattr(Parser, "batches", counting)
    assert len(flat(iter(second.next, END))) == len((tmp_path / "parsed").read_text()) == 5


@pytest.mark.parametrize(
    ("change", "workers", "warning"),
    [(dict(batch_size=2), 2, "batch size was 3 and is now 2"), ({}, 3, "worker count was 2")],
)
def test_other_settings_warn_and_go_on_from_the_same_record(tmp_path, change, workers, warning):
    first = ResumableIterator(
        loader(records(tmp_path, shuffle=False), num_workers=2), 1, resumable=True
    )
    first.next(), first.next()
    data = loader(records(tmp_path, shuffle=False, **change), num_workers=workers)
    second = ResumableIterator(data, 1, resumable=True)
    with pytest.warns(UserWarning, match=warning):
        second.load_state_dict(first.state_dict())
    first.close()
    assert flat(iter(second.next, END)) == list(range(6, 14))
