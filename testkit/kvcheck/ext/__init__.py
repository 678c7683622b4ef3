"""What targets share. With `kvcheck` itself, it is all that the built-in ones may import; see docs/targets.md.

`kvcheck.ext.scripted` is for a Python library with dense caches, and `kvcheck.ext.llama_cpp` for a llama.cpp build.
"""

from kvcheck.cases.operation import Operation
from kvcheck.cases.ops import Shift
from kvcheck.cases.text_files import write_text
from kvcheck.errors import described, summary
from kvcheck.ext.endpoint import Endpoint, LaunchedEndpoint, Misread
from kvcheck.ext.launcher import Launched
from kvcheck.ext.letters import Letters
from kvcheck.ext.pictures import between_images, image_part, pixels_of
from kvcheck.ext.places import place_for
from kvcheck.ext.reproducer import Reproducer, attempts
from kvcheck.ext.routes import ROUTES
from kvcheck.ext.streams import ASCII_ONLY, Streams, listed_token
from kvcheck.ext.transcript import RightRow, Transcript
from kvcheck.ext.twin import WithTwin
from kvcheck.fixtures.image_encoders import IMAGE_ENCODERS
from kvcheck.fixtures.vision import Seeing
from kvcheck.models.adapter import ADAPTERS, adapted
from kvcheck.models.draft import draft_model
from kvcheck.models.protocol import is_trained
from kvcheck.models.served import ServedModel
from kvcheck.oracle.contract import edited, room
from kvcheck.oracle.history import additions, within
from kvcheck.protocols.client import N_TOP, PATIENCE, Answer, Breach, Client, Denied, common_length
from kvcheck.protocols.declarations import Declarations, version_of
from kvcheck.protocols.driver import batch_of, follow_up
from kvcheck.protocols.exporter import Exporter
from kvcheck.protocols.fingerprints import STOP, UNWRITTEN, Completion, Slot, Slots
from kvcheck.protocols.promises import Promise, Source, most_left_by
from kvcheck.protocols.serving import Drawn, Options
from kvcheck.protocols.serving_setup import options_of

__all__ = [
    "ADAPTERS",
    "ASCII_ONLY",
    "IMAGE_ENCODERS",
    "N_TOP",
    "PATIENCE",
    "ROUTES",
    "STOP",
    "UNWRITTEN",
    "Answer",
    "Breach",
    "Client",
    "Completion",
    "Declarations",
    "Denied",
    "Drawn",
    "Endpoint",
    "Exporter",
    "Launched",
    "LaunchedEndpoint",
    "Letters",
    "Misread",
    "Operation",
    "Options",
    "Promise",
    "Reproducer",
    "RightRow",
    "Seeing",
    "ServedModel",
    "Shift",
    "Slot",
    "Slots",
    "Source",
    "Streams",
    "Transcript",
    "WithTwin",
    "adapted",
    "additions",
    "attempts",
    "batch_of",
    "between_images",
    "common_length",
    "described",
    "draft_model",
    "edited",
    "follow_up",
    "image_part",
    "is_trained",
    "listed_token",
    "most_left_by",
    "options_of",
    "pixels_of",
    "place_for",
    "room",
    "summary",
    "version_of",
    "within",
    "write_text",
]
