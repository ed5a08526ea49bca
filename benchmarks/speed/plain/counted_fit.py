"""Plain `model.fit` on the model and the batches of a config, with what the test device counts in a step."""

import sys

from data import samples

from device.counting import Counting
from macml.runner.worker.remedies import precautions

# Without it, masked attention does not run on Metal's kernels at all.
precautions.install(lambda *_: None)
parts = samples.assembled(*sys.argv[1:])
data = parts.train.dataset(0)
parts.model.fit(data, epochs=2, verbose=0, shuffle=False, callbacks=[Counting()])
