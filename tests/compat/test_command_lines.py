"""Habits of YOLOX's shell scripts, up to where training would begin."""

import pytest


@pytest.fixture
def asked(cli, written, monkeypatch):
    """The command's outcome, with the experiment that it would train as `exp`."""

    def ask(line):
        started = []
        monkeypatch.setattr("detector.engine.train.train", lambda exp, *_, **__: started.append(exp))
        result = cli("train", "-f", written(), "device=cpu", *line.split())
        result.exp = started[0] if started else None
        return result

    return ask


@pytest.mark.parametrize(
    ("line", "cache"),
    [
        ("--cache max_epoch 7", "ram"),
        ("degrees 7 --cache max_epoch 7 shear 1", "ram"),
        ("shear 1 --cache max_epoch=7", "ram"),
        ("--cache disk max_epoch 7", "disk"),
        ("max_epoch 7 --cache", "ram"),
    ],
)
def test_a_bare_cache_flag_leaves_the_settings_after_it(asked, line, cache):
    exp = asked(line).exp
    assert exp.cache == cache
    assert exp.max_epoch == 7


@pytest.mark.parametrize(
    ("line", "status", "told"),
    [
        ("-d 0", 0, "runs as -d 1"),
        ("-d -1", 2, "cannot be negative"),
        ("--dist-url auto", 0, "no effect on one machine"),
        ("--cache disc shear 1", 2, "cache is 'disc'"),
    ],
)
def test_a_flag_that_is_not_taken_at_its_word_says_so(asked, line, status, told):
    result = asked(line)
    assert result.returncode == status
    assert told in result.stderr
    assert (result.exp is None) == bool(status)
