"""tools/predict-loops, on a loop that is short enough to count."""

import subprocess
import sys
from pathlib import Path

TOOL = Path(__file__).parents[2] / "tools/predict-loops"

# Beside each instruction of the inner loop are its cycles of register reads.
CODE = [
    "MOV R0, RZ",
    "MOV R1, RZ",
    "IMMA.16832.S8.S8 R4, R8.ROW, R12.COL, R16",  # 5, but it takes 5.7
    "FFMA R20, R22.reuse, R4, R23.reuse",  # 2
    "FFMA R21, R22, R5, R23",  # 1
    "FFMA R24, R26, R20, R24",  # 3
    "@P0 BRA 0x90",  # 1
    "LDGSTS.E.128 [R2], [R30.64]",  # 2, a quarter of the time
    "HMMA.1688.F32 R24, R32, R34, R24",  # 4, a quarter of the time
    "@P1 BRA 0x20",  # 1
    "@P2 BRA 0x10",
]


def predict(text):
    return subprocess.run([sys.executable, TOOL], input=text, capture_output=True, text=True)


def test_the_busiest_unit_sets_the_rate():
    kernel = "Function : _Z17int8_dense_kernelI9Q6KBlocksE\n"
    kernel += "".join(f"    /*{16 * i:04x}*/    {line} ;\n" for i, line in enumerate(CODE))
    rows = predict(f"code for sm_86\n{kernel}code for sm_90a\n{kernel}").stdout.splitlines()[-2:]
    assert [" ".join(row.split()) for row in rows] == [
        f"RTX 3090 int8 q6_K 6.5 15.2 20.0 {8192 / 20 * 4 * 82 * 1.695e-3:.0f}",
        f"H100 SXM int8 q6_K 6.5 15.2 4.5 {8192 / 15.2 * 4 * 132 * 1.98e-3:.0f}",
    ]


def test_other_input_gets_one_line():
    done = predict("no code")
    assert (done.returncode, done.stderr.count("\n"), "cuobjdump" in done.stderr) == (1, 1, True)
