import re

from support import assert_uses_fused_op

import own_cell


def test_example_learns_on_the_kernels(capsys):
    with assert_uses_fused_op():
        own_cell.main([])
    assert float(re.search(r"error (\S+)", capsys.readouterr().out)[1]) < 0.02
