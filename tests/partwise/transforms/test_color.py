import os
import subprocess
import sys

from partwise.transforms.color import ColorJitter
from tests.helpers import make_noise_image

NETWORK_AUDIT_SCRIPT = """
import os, sys
from PIL import Image
NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo", "urllib.Request")
sys.addaudithook(lambda event, _: os._exit(3) if event in NETWORK_EVENTS else None)
from partwise.transforms.color import ColorJitter
ColorJitter()(Image.new("RGB", (9, 9)), 0)
"""


def test_color_jitter_depends_only_on_seed():
    def render_with_each_seed():
        jitter = ColorJitter()
        return [jitter(make_noise_image(0), seed).tobytes() for seed in range(12)]

    outputs = render_with_each_seed()
    assert outputs == render_with_each_seed()
    assert len(set(outputs)) > 6


def test_color_jitter_disables_albumentations_version_check():
    environment = {key: value for key, value in os.environ.items() if "ALBUMENTATIONS" not in key}
    assert subprocess.run([sys.executable, "-c", NETWORK_AUDIT_SCRIPT], env=environment).returncode == 0
