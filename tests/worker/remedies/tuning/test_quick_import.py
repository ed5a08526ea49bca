import subprocess
import sys

import pytest

pytestmark = [pytest.mark.tensorflow, pytest.mark.full]

PROGRAM = """
import sys
from macml.runner.worker.remedies.tuning.quick_import import import_keras
import_keras()
assert not {"sklearn", "matplotlib", "scipy.signal"} & set(sys.modules)

import keras, numpy, scipy.io.wavfile
scipy.io.wavfile.write("sound.wav", 8000, numpy.ones(800, "int16"))
audio = keras.src.utils.audio_dataset_utils  # Its public way in needs the grain package.
assert len(audio.signal.resample(audio.wavfile.read("sound.wav")[1], 400)) == 400
assert hasattr(keras.wrappers.SKLearnClassifier, "get_params")
"""


def test_what_the_import_leaves_out_still_works_when_used(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
