from concurrent.futures import ThreadPoolExecutor

pool = ThreadPoolExecutor(1)
pool.submit(print).result()

import keras  # noqa: E402
import numpy as np  # noqa: E402

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, "relu", kernel_initializer="ones")])
rows = np.array([[-1, -2], [3, 4]], "float32")
print(pool.submit(lambda: model(rows).numpy().ravel()).result())
