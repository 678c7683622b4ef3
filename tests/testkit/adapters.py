"""Targets that misbehave on purpose, built on the engine. Workers import them by name."""

import dataclasses
import os
import sys
import time

import kvcheck
from kvcheck import EngineTarget, Refused, Rule, SeqCp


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
