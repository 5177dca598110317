# The set-up that the scripts and .ci/run share. Everything goes to .venv/ and build/ in the checkout,
# apart from the hosts, which `ggml-ssd host install` keeps in ~/.cache/ggml-ssd.
# shellcheck shell=bash

set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# The GPUs' compute capabilities as CMake writes them, such as "86-real;90-real". Nothing if there is no GPU.
gpu_architectures() {
    { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
        sed -n 's/^\([0-9]*\)\.\([0-9]\)$/\1\2-real/p' | sort -u | paste -sd ';'
}

# Creates .venv if need be, and puts it first on PATH.
enter_venv() {
    local python=${PYTHON:-python3} compiler=${CXX:-c++}
    command -v "${compiler%% *}" >/dev/null || die "a C++ compiler is needed: install g++"
    if ! "$venv/bin/python" -c 'import scikit_build_core' 2>/dev/null; then
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
            die "Python 3.10 or later is needed: name one in PYTHON"
        say "creating $venv"
        "$python" -m venv "$venv" || die "$python cannot make a virtual environment: install python3-venv"
        "$venv/bin/python" -m pip install --quiet 'scikit-build-core>=1.2' cmake ninja
    fi
    export PATH=$venv/bin:$PATH
}

# build_package PIP_COMMAND BUILD_DIR CMAKE_OPTIONS [PIP ARGUMENT...] has pip build with this environment's own tools, so
# that a later build in the same folder is short. The user's CMAKE_ARGS come last, and so win.
build_package() {
    local command=$1 folder=$2 options="$3 ${CMAKE_ARGS:-}" compiler
    shift 3
    compiler=$(CMAKE_ARGS=$options python "$root/scripts/package_version.py" requirements)
    [[ ! $compiler ]] || python -m pip install --quiet "$compiler" || return
    CMAKE_ARGS=$options python -m pip "$command" --no-build-isolation --config-settings "build-dir=$folder" "$@"
}

# install_package NAME EXTRAS [CMAKE OPTION...] builds in build/NAME, which is kept.
install_package() {
    local name=$1 extras=$2
    shift 2
    local log=$root/build/$name.log
    say "building and installing ggml-ssd, which takes minutes the first time; the log is $log"
    mkdir -p "$root/build"
    if ! build_package install "$root/build/$name" "$*" --verbose "${root}[$extras]" >"$log" 2>&1; then
        tail -n 60 "$log" >&2
        die "the installation failed; its whole output is in $log"
    fi
    say "installed $(ggml-ssd --version)"
}
