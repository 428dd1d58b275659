#!/bin/sh
# Usage: install.sh sglang|vllm FOLDER
# Installs the real engine from its makers' wheel, beside a CPU build of torch and with the stand-ins that let it run.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
"${PYTHON:-python3}" -m venv "$2"
"$2/bin/pip" install --quiet --no-compile torch==2.13.0
# The list is whole. The engine's own would bring gigabytes of CUDA.
"$2/bin/pip" install --quiet --no-compile --no-deps --requirement "$here/$1/requirements.txt"
site=$("$2/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cp "$here/vision_ops.py" "$here/linear_attention.py" "$site"
printf '%s\n' "import vision_ops" "$here/$1" > "$site/stand_ins.pth"
mkdir -p "$site/cpu_stand_ins-0.dist-info"
printf '%s\n' "Name: cpu_stand_ins" "Version: 0" > "$site/cpu_stand_ins-0.dist-info/METADATA"
printf '%s\n' "[vllm.general_plugins]" "cpu = cpu_stand_ins:register" "[sglang.srt.plugins]" "cpu = cpu_stand_ins:register" \
    > "$site/cpu_stand_ins-0.dist-info/entry_points.txt"
