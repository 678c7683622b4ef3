"""Targets that misbehave on purpose, built on the engine. Workers import them by name."""

import dataclasses
import functools
import os
import signal
import sys
import time
from pathlib import Path

import kvcheck
from kvcheck import EngineTarget, Refused, Rule, SeqCp
from kvengine import Batch


class Faulty(EngineTarget):
    name = "faulty"
    version = "1.0"

    def open(self, model, options):
        session = super().open(model, options)
        self.damage(session)
        return session


class DivideDoesNothingRight(Faulty):
    """Keys go wrong after a divide."""

    def damage(self, session):
        decode, divide, divided = session.decode, session.seq_div, []
        session.seq_div = lambda *args: divided.append(divide(*args))
        session.decode = lambda batch: decode(batch) * (1.5 if divided else 1)


class TwoFaults(DivideDoesNothingRight):
    """And keep does nothing."""

    def damage(self, session):
        super().damage(session)
        session.seq_keep = session.bounds


class WrongAfterCopyToo(DivideDoesNothingRight):
    """A second fault of the same kind."""

    def damage(self, session):
        super().damage(session)
        decode, copy, copied = session.decode, session.seq_cp, []
        session.seq_cp = lambda *args: copied.append(copy(*args))
        session.decode = lambda batch: decode(batch) * (1.5 if copied else 1)


class Fixed(Faulty):
    def damage(self, session):
        pass


class AlwaysFull(Faulty):
    def damage(self, session):
        def decode(batch):
            raise Refused("full")

        session.decode = decode


class DropsARow(Faulty):
    def damage(self, session):
        decode = session.decode
        session.decode = lambda batch: decode(batch)[-1:]


class Raises(Faulty):
    def damage(self, session):
        def clear():
            raise RuntimeError('<script>document.title="run"</script> & \x1b[31m[bold]')

        session.clear = clear


class OtherArithmetic(Faulty):
    def capabilities(self, model, options):
        return dataclasses.replace(super().capabilities(model, options), shares_arithmetic=False)

    def open(self, model, options):
        return EngineTarget.open(self, kvcheck.tiny_model(model.arch, seed=99), options)


class Opaque(Faulty):
    """As a user's engine is: it may compute otherwise, for all that kvcheck knows, and it has no `forward`."""

    def capabilities(self, model, options):
        return dataclasses.replace(super().capabilities(model, options), shares_arithmetic=False)

    def damage(self, session):
        pass


class Forgetful(Opaque):
    """Only the last 16 tokens stay."""

    def capabilities(self, model, options):
        return kvcheck.dense_capabilities(("decode",))

    def damage(self, session):
        decode, rows = session.decode, []

        def one_by_one(batch):
            rows.clear()
            for token, seqs, pos in zip(batch.tokens, batch.seqs, batch.positions, strict=True):
                session.seq_rm(seqs[0], None, max(pos - 15, 0))
                rows.extend(decode(Batch([token], [seqs], [pos], [True])))
            return rows

        session.decode, session.bounds = (
            one_by_one,
            lambda seq: (0, bounds(seq)[1]) if bounds(seq)[1] >= 0 else (-1, -1),
        )
        bounds = functools.partial(type(session).bounds, session)


class IgnoresRopeScaling(Opaque):
    def open(self, model, options):
        hparams = dataclasses.asdict(model.hparams) | {"rope_scaling": "none"}
        return super().open(kvcheck.tiny_model(model.arch, **hparams), options)


class Quirky(WrongAfterCopyToo):
    def capabilities(self, model, options):
        quirk = Rule("a copy spoils it", lambda history, op, verdict: isinstance(op, SeqCp))
        return dataclasses.replace(super().capabilities(model, options), ops=("decode", "seq_cp"), quirks=[quirk])


class Aborts(Faulty):
    isolated = True

    def damage(self, session):
        def clear():
            print("noise on stdout", flush=True)
            print("assertion failed: cells > 0", file=sys.stderr, flush=True)
            os.abort()

        session.clear = clear


class Hangs(Faulty):
    isolated = True

    def damage(self, session):
        def clear():
            with open(os.environ.get("HANG_NOTE", os.devnull), "w") as note:  # noqa: PTH123
                note.write(str(os.getpid()))
            time.sleep(600)

        session.clear = clear


class Incomplete(Faulty):
    def damage(self, session):
        session.seq_keep = None


class Unruly(Faulty):
    """Does what $MISDEED names."""

    def capabilities(self, model, options):
        if os.environ["MISDEED"] == "exit in capabilities":
            sys.exit(0)
        return None if os.environ["MISDEED"] == "no capabilities" else super().capabilities(model, options)

    def damage(self, session):
        decode = session.decode

        def fail(error):
            raise error

        name, call = {
            "exit": ("decode", lambda batch: sys.exit(0)),
            "hard exit": ("decode", lambda batch: os._exit(0)),
            "tuple": ("decode", lambda batch: (decode(batch), session)),
            "words": ("decode", lambda batch: "logits"),
            "bounds": ("bounds", lambda seq: None),
            "close": ("close", lambda: fail(RuntimeError("it is stuck"))),
            "surrogate": ("decode", lambda batch: fail(ValueError("\udc80 \x1b[2J"))),
            "signal": ("decode", lambda batch: os.kill(os.getpid(), signal.SIGRTMIN + 3)),
            "segfault": ("decode", lambda batch: os.kill(os.getpid(), signal.SIGSEGV)),
            "slow": ("clear", lambda: time.sleep(0.3)),
            "killed": ("decode", lambda batch: os.kill(os.getpid(), signal.SIGKILL)),
            "memory": ("decode", lambda batch: fail(MemoryError())),
            "import": ("decode", lambda batch: __import__("no_such_engine")),
        }[os.environ["MISDEED"]]
        setattr(session, name, call)


class CrashesWhenTired(Fixed):
    """In the third context of a process, whatever the case."""

    isolated, n_opened = True, 0

    def open(self, model, options):
        self.n_opened += 1
        if self.n_opened == 3 and not Path(os.environ["CRASH_NOTE"]).exists():
            Path(os.environ["CRASH_NOTE"]).touch()
            os.abort()
        return super().open(model, options)


class CrashesFarOut(Faulty):
    isolated = True

    def damage(self, session):
        decode = session.decode
        session.decode = lambda batch: os.abort() if max(batch.positions) > 2000 else decode(batch)


class WritesPrograms(DivideDoesNothingRight):
    def reproducer(self, case, outcome, folder):
        (folder / "show.py").write_text(f"OPS = {[op.name for op in case.ops]}\n{os.environ['PROGRAM']}")
        return "python show.py"


class FailsThenHangs(Hangs):
    """Its first finding is complete before it hangs."""

    def damage(self, session):
        if list(Path(os.environ["HANG_NOTE"]).parent.glob("out/*/model.gguf")):
            super().damage(session)
        else:
            DropsARow.damage(self, session)


class WrongAfterCopy(Faulty):
    def damage(self, session):
        decode, copy, copied = session.decode, session.seq_cp, []
        session.seq_cp = lambda *args: copied.append(copy(*args))
        session.decode = lambda batch: decode(batch) * (1.5 if copied else 1)


class WrongAfterDivideByThreeToo(DivideDoesNothingRight):
    """A new fault in the very call that has an old one."""

    def damage(self, session):
        super().damage(session)
        divide = session.seq_div
        session.seq_div = lambda seq, p0, p1, d: divide(seq, p0, p1, min(d, 2))


class LacksMamba(Fixed):
    def open(self, model, options):
        if model.arch == "mamba2":
            raise kvcheck.Unsupported("no such model")
        return super().open(model, options)


class BrokenForSome(DivideDoesNothingRight):
    """It cannot be set up for qwen2, aborts on qwen3, and hangs on qwen3moe."""

    isolated = True

    def capabilities(self, model, options):
        if model.arch == "qwen2":
            raise RuntimeError("no kernels")
        return super().capabilities(model, options)

    def open(self, model, options):
        {"qwen3": os.abort, "qwen3moe": lambda: time.sleep(600)}.get(model.arch, int)()
        return super().open(model, options)


class AbortsOnClearToo(DivideDoesNothingRight):
    isolated = True

    def damage(self, session):
        super().damage(session)
        session.clear = lambda **_: os.abort()
