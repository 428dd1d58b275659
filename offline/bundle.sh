#!/bin/sh
# Usage: bundle.sh PYTHON FOLDER
# Gathers all that prove.py needs on a machine with no network, which has what image.txt lists.
set -eu
python=$1 folder=$2 limit=64
rm -rf "$folder"
platforms=$(for glibc in 17 24 27 28 31 34; do echo "--platform manylinux_2_${glibc}_x86_64"; done)
"$python" -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
    $platforms --platform manylinux2014_x86_64 \
    --constraint constraints.txt --requirement offline/carried.txt --dest "$folder/wheels"
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$folder/wheels" .
tar --create --exclude __pycache__ tests benchmarks examples README.md conftest.py pyproject.toml | tar --extract --directory "$folder"
cp offline/prove.py "$folder"
size=$(du -sm "$folder" | cut -f1)
echo "$folder holds $size MiB. On the other machine: python3 $folder/prove.py"
[ "$size" -le $limit ] || { echo "That is over the limit of $limit MiB." >&2; exit 1; }
