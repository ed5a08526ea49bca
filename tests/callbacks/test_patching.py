import inspect

from macml.callbacks.patching import wrap


def test_a_wrapped_function_shows_the_arguments_of_the_original():
    class Layer:
        def __init__(self, units, *, name=None):
            self.units = units

    before = inspect.getfullargspec(Layer.__init__), inspect.signature(Layer)
    undo = wrap(Layer, "__init__", lambda stock, layer, units: stock(layer, 2 * units))
    assert (inspect.getfullargspec(Layer.__init__), inspect.signature(Layer)) == before
    assert Layer(3).units == 6
    undo()
