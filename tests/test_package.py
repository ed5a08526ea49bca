import subprocess
import sys


def test_the_supervisor_starts_without_the_heavy_imports():
    program = (
        "import sys, macml.callbacks, macml.runner.cli.train, macml.runner.launch, macml.runner.cli.predict\n"
        "print([name for name in ('tensorflow', 'keras', 'mlflow', 'pandas') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
