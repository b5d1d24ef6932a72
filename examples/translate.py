"""Trains a translation model, and scores the epoch that does best on the validation set.

The files have a sentence on each line, with spaces between its tokens. Without files it learns a
generated task, in about a minute. It needs sacrebleu and matplotlib.
"""

from __future__ import annotations

import argparse
import copy
import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from translation import data, models, plots, training
from translation.data import InputError, Languages, Pair, Vocabulary
from translation.search import translate

# Width, encoder layers, decoder layers, dropout and rate.
DEFAULTS = {
    "bahdanau": (256, 1, 1, 0.25, 3e-3),
    "luong": (256, 1, 1, 0.25, 3e-3),
    "rnmt": (256, 3, 2, 0.2, 2e-3),
    "transformer": (256, 3, 3, 0.1, 1e-3),
}
COUNTS = (
    "width",
    "encoder_layers",
    "decoder_layers",
    "epochs",
    "steps",
    "batch",
    "warmup",
    "beams",
)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add, files = parser.add_argument, ("SOURCE", "TARGET")
    add("--train", nargs=2, type=Path, metavar=files)
    add("--valid", nargs=2, type=Path, metavar=files, help="default: a twentieth of --train")
    add("--test", nargs=2, type=Path, metavar=files, help="default: the validation set")
    add("--encoding", default="utf-8", help="of those files (default: utf-8)")
    add("--architecture", choices=DEFAULTS, default="bahdanau")
    add("--transparent", action="store_true", help="attend to a mix of all the encoder's layers")
    add("--width", type=int, help="a multiple of 8; this and the next four suit the architecture")
    add("--encoder-layers", type=int)
    add("--decoder-layers", type=int)
    add("--dropout", type=float)
    add("--rate", type=float)
    add("--epochs", type=int, default=12)
    add("--steps", type=int, help="train for this many updates instead")
    add("--batch", type=int, default=64, help="sentences (default: 64)")
    add("--warmup", type=int, default=200, help="updates (default: 200)")
    add("--beams", type=int, default=5)
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--out", type=Path, default=Path("build/translation"), help="default: %(default)s")
    add("--resume", action="store_true", help="continue the run in --out, given the same options")
    options = parser.parse_args(arguments)

    usual = list(DEFAULTS[options.architecture])
    if not options.train:
        usual[0], usual[3] = 96, 0.0
    names = ("width", "encoder_layers", "decoder_layers", "dropout", "rate")
    for name, value in zip(names, usual, strict=True):
        if getattr(options, name) is None:
            setattr(options, name, value)
    for name in COUNTS:
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if options.width % 8 or not 0 <= options.dropout < 1 or not 0 < options.rate < math.inf:
        parser.error("--width must be a multiple of 8, --dropout in [0, 1), and --rate positive")
    if not options.train and (options.valid or options.test):
        parser.error("--valid and --test need --train")
    try:
        torch.empty(0, device=options.device)
    except (RuntimeError, AssertionError) as error:
        parser.error(f"--device: {error}")
    return options


def read(options: argparse.Namespace) -> tuple[list[Pair], list[Pair], list[Pair]]:
    if not options.train:
        return (
            data.generated_pairs(6000, 0),
            data.generated_pairs(200, 1),
            data.generated_pairs(200, 2),
        )
    train, valid, test = (
        files and data.read_pairs(files[0], files[1], options.encoding)
        for files in (options.train, options.valid, options.test)
    )
    if not valid:
        valid, train = train[::20], [pair for i, pair in enumerate(train) if i % 20]
    if not train:
        raise InputError(f"{options.train[0]} has too few sentences to spare one; pass --valid")
    print(f"{len(train)} pairs to train on, and {len(valid)} to validate")
    return train, valid, test or valid


def set_up(options: argparse.Namespace, train: list[Pair]) -> tuple[Languages, training.Trainer]:
    languages = Languages(*(Vocabulary.of((pair[i] for pair in train), 30000) for i in (0, 1)))
    torch.manual_seed(options.seed)
    words = (len(languages.source.words), len(languages.target.words))
    model = models.build(design_of(options), words).to(options.device)
    steps = options.steps or options.epochs * math.ceil(len(train) / options.batch)
    return languages, training.Trainer(model, options.rate, options.warmup, steps)


def design_of(options: argparse.Namespace) -> models.Design:
    return models.Design(
        *(getattr(options, field.name) for field in dataclasses.fields(models.Design))
    )


def run(options: argparse.Namespace) -> float:
    train, valid, test = read(options)
    languages, trainer = set_up(options, train)
    model, path = trainer.model, options.out / "checkpoint.pt"
    same = {"design": dataclasses.asdict(design_of(options)), "words": [v.words for v in languages]}
    state: dict[str, Any] = {"format": 1, "epoch": 0, "bleu": -1.0, **same}
    if options.resume:
        state = training.load(path)
        if any(state[name] != same[name] for name in same):
            raise InputError(f"{path} is from other data, or another model: {state['design']}")
        model.load_state_dict(state["model"])
        trainer.optimiser.load_state_dict(state["optimiser"])
        trainer.done = state["done"]
    elif options.train and path.exists():
        raise InputError(f"{path} exists; pass --resume, or another --out")
    options.out.mkdir(parents=True, exist_ok=True)

    while trainer.done < trainer.steps:
        state["epoch"] += 1
        torch.manual_seed(seed := 1000 * options.seed + state["epoch"])  # a resumed run is the same
        figures = trainer.epoch(data.shuffled_batches(train, options.batch, seed), languages)
        figures["validation loss"] = training.mean_loss(model, languages, valid)
        score = training.bleu(translate(model, languages, [s for s, _ in valid], 1), valid)
        shown = ", ".join(f"{name} {value:.5g}" for name, value in figures.items())
        print(f"epoch {state['epoch']}: {shown}, greedy BLEU {score:.1f}", flush=True)
        if score >= state["bleu"]:
            state |= {"bleu": score, "best": copy.deepcopy(model.state_dict())}
        state |= {"model": model.state_dict(), "optimiser": trainer.optimiser.state_dict()}
        training.save(path, state | {"done": trainer.done})

    model.load_state_dict(state["best"])
    found = translate(model, languages, [source for source, _ in test], options.beams)
    (options.out / "translations.txt").write_text(
        "".join(" ".join(s) + "\n" for s in found), "utf-8"
    )
    plots.plot(model, languages, (test[0][0], found[0]), options.out)
    print(f"test BLEU {(score := training.bleu(found, test)):.1f}, with {options.beams} beams")
    return score


if __name__ == "__main__":
    try:
        run(parse(None))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
