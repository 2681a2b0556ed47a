tilewheel init mykernels > /dev/null
cp 5_attention.py mykernels/src/mykernels/kernels.py
echo "from mykernels.kernels import attention as attention" > mykernels/src/mykernels/__init__.py
python -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist ./mykernels
python -m pip install --quiet --no-deps --target site dist/mykernels-*.whl
PYTHONPATH=site python -c "
import sys, numpy as np
from mykernels import attention
x = np.ones((2, 100, 64), np.float32)
print(attention(x, x, x).shape, 'tilewheel' in sys.modules)"
