"""The translation trainer, the small ELMo, and a cell of one's own."""

import itertools
import sys

import pytest
import torch
from support import TESTS, assert_identical, assert_same

pytest.importorskip("sacrebleu")
sys.path.insert(0, str(TESTS.parent / "examples"))

import elmo
import long_classifier
import own_cell
import translate
from translation import data, models, search, training

import recurra

GERMAN, ENGLISH = "ein bär läuft\nzwei\u2028bären\n", "a bear runs\ntwo bears\n"
PAIRS = [(["ein", "bär", "läuft"], ["a", "bear", "runs"]), (["zwei", "bären"], ["two", "bears"])]
each_architecture = pytest.mark.parametrize("architecture", translate.DEFAULTS)


def files(folder, source, target, encoding="utf-8"):
    paths = [folder / "text.de", folder / "text.en"]
    for path, text in zip(paths, (source, target), strict=True):
        path.write_bytes(text.encode(encoding))
    return paths


def run(*flags):
    return translate.run(translate.parse(["--device", "cpu", *map(str, flags)]))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: " \n" + text.replace("\n", "\n\n"),
        lambda text: text.removesuffix("\n"),
        lambda text: text + "\n" * ("ein" in text),
        lambda text: text.replace("ä", "a\u0308").replace(" ", " \t"),
    ],
    ids=["crlf", "bom", "blank pairs", "no last newline", "one more newline", "decomposed"],
)
def test_untidy_files_read_like_clean_ones(tmp_path, change):
    assert data.read_pairs(*files(tmp_path, change(GERMAN), change(ENGLISH))) == PAIRS


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_or_read(tmp_path, encoding):
    paths = files(tmp_path, GERMAN.replace("\u2028", " "), ENGLISH, encoding)
    with pytest.raises(data.InputError, match=r"text.de is not utf-8 text.*--encoding"):
        data.read_pairs(*paths)
    assert data.read_pairs(*paths, encoding) == PAIRS


def test_unusable_files_are_named(tmp_path):
    for message, source, target in [
        (r"text.de has 3 lines, but .*text.en has 2", GERMAN + "drei\n", ENGLISH),
        (r"text.de and .*text.en hold no pair", "", "\n"),
    ]:
        with pytest.raises(data.InputError, match=message):
            data.read_pairs(*files(tmp_path, source, target))
    with pytest.raises(data.InputError, match=r"cannot read .*absent"):
        data.read_pairs(tmp_path / "absent", tmp_path)


@pytest.mark.parametrize("flags", ["--width 7", "--beams 0", "--dropout 1", "--device abacus"])
def test_bad_flags(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        translate.parse(flags.split())
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


def small_model(architecture, words=6):
    return models.build(models.Design(architecture, 8, 2, 2, 0.1, True), (9, words)).double().eval()


@each_architecture
def test_padding_changes_nothing(architecture):
    model, tokens = small_model(architecture), torch.tensor([[2, 4, 5]] * 2)
    source = torch.tensor([[5, 3, 0, 0], [6, 7, 8, 3]])
    both = model.decode(tokens, *model.encode(source))[0]
    assert_same(both[:1], model.decode(tokens[:1], *model.encode(source[:1, :2]))[0])


@each_architecture
@torch.no_grad()
def test_enough_beams_find_the_best_of_all_sentences(architecture):
    """There are two words, and a source of one token allows seven."""
    model, source = small_model(architecture), torch.tensor([[5], [8]])
    ends = [[*words, data.END] for n in range(7) for words in itertools.product([4, 5], repeat=n)]
    every = [*ends, *map(list, itertools.product([4, 5], repeat=7))]
    targets = torch.tensor([row + [data.PAD] * (7 - len(row)) for row in every])
    for own, found in zip(source, search.beam_search(model, source, 256), strict=True):
        batch = data.Batch(own.expand(len(every), 1), targets)
        logits = model.logits(model.decode(batch.teacher, *model.encode(batch.source))[0])
        scores = logits.log_softmax(-1).gather(2, targets[..., None])[..., 0] * (targets > 0)
        assert found.tolist() == targets[(scores.sum(1) / (targets > 0).sum(1)).argmax()].tolist()


def test_the_generated_task_is_learnt(tmp_path):
    torch.set_num_threads(1)
    assert (
        run(
            "--steps",
            280,
            "--warmup",
            20,
            "--rate",
            0.01,
            "--width",
            48,
            "--batch",
            32,
            "--out",
            tmp_path,
        )
        > 80
    )
    assert (tmp_path / "alignment.png").read_bytes().startswith(b"\x89PNG")


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    texts = (
        "".join(" ".join(pair[i]) + "\n" for pair in data.generated_pairs(40, 0)) for i in (0, 1)
    )
    flags = ["--train", *files(tmp_path, *texts), "--architecture", "rnmt", "--transparent"]
    flags += ["--width", 8, "--epochs", 2, "--batch", 16, "--out"]
    run(*flags, tmp_path / "whole")
    assert (tmp_path / "whole" / "layer-weights.png").exists()
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(training, "save", lambda *given, save=training.save: sys.exit(save(*given)))
        run(*flags, tmp_path / "broken")
    with pytest.raises(data.InputError, match="pass --resume"):
        run(*flags, tmp_path / "broken")
    with pytest.raises(data.InputError, match="another model"):
        run(*flags, tmp_path / "broken", "--resume", "--width", 16)
    run(*flags, tmp_path / "broken", "--resume")
    saved = (training.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "broken"))
    assert_identical(*(list(own["model"].values()) for own in saved))
    (tmp_path / "broken" / "checkpoint.pt").write_text("damaged")
    with pytest.raises(data.InputError, match="cannot resume from"):
        run(*flags, tmp_path / "broken", "--resume")


def test_neither_direction_of_elmo_sees_the_word_that_it_predicts():
    model, words = elmo.Elmo(), elmo.corpus(3, 0)[0]
    changed = words.clone()
    changed[:, 2] += 1
    before, after = (model(own)[-1] for own in (words, changed))
    assert torch.equal(before[:, :2, :32], after[:, :2, :32])
    assert torch.equal(before[:, 3:, 32:], after[:, 3:, 32:])
    assert not torch.equal(before[:, 3, :32], after[:, 3, :32])


def test_the_mix_tags_better_than_the_characters():
    torch.set_num_threads(1)
    model = elmo.pretrain(60)
    assert elmo.tag(model, [0, 1, 2])[0] > elmo.tag(model, [0])[0] + 0.1


def test_a_cell_of_ones_own_learns_as_its_loop_does():
    with recurra.backend("cpu"):
        looped, fused = own_cell.main(["--updates", "12"])[..., 0].unbind(1)
    torch.testing.assert_close(fused, looped, rtol=0, atol=1e-4)
    assert fused[-1] < fused[0] - 0.5


def test_a_longformer_learns_as_its_dense_form_does():
    with recurra.backend("cpu"):
        dense, sparse = long_classifier.main(["--updates", "12", "--length", "160"])[..., 0].unbind(
            1
        )
    torch.testing.assert_close(sparse, dense, rtol=0, atol=1e-4)
    assert sparse[-4:].mean() < sparse[:4].mean()


def test_the_cells_text_as_people_save_it(tmp_path, capsys):
    text, path = "zwei bären laufen\n" * 9, tmp_path / "text.txt"
    for saved in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        path.write_bytes(saved)
        assert own_cell.read(path) == text
    for saved in (
        text.encode("utf-16"),
        text.encode("latin-1"),
        "ab".encode("utf-16-le") * 99,
        b"",
    ):
        path.write_bytes(saved)
        with pytest.raises(SystemExit):
            own_cell.main([str(path)])
        assert "cannot use" in capsys.readouterr().err
