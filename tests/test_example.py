import re
import subprocess
import sys
from pathlib import Path

from support import only

EXAMPLE = Path(__file__).parents[1] / "examples" / "word_vectors.py"


@only("numpy", "cupy")
def test_word_vectors_learn(xp, monkeypatch):
    library = "CuPy" if "cupy" in xp.__name__ else "NumPy"
    if library == "NumPy":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    assert re.search(rf"Device: .*\({library}\)", output)
    assert re.search(r"exception: .*(raise|except)", output)
    assert float(re.search(r"random word ([\d.]+)%", output)[1]) >= 70
