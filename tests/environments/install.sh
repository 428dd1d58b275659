#!/bin/sh
# Usage: install.sh openenv|swift|verifiers FOLDER
# Installs a library whose pins clash with Treadle's: in a Python of its own, or bare, to be put on the path.
set -eu
case $1 in
swift)
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --no-deps --upgrade --target "$2" \
        ms-swift==4.6.0 addict==2.4.0 dacite==1.9.3 json-repair==0.64.11 modelscope==1.40.3 modelscope-hub==0.5.1
    exit ;;
openenv) wanted=openenv==0.10.0 ;;
verifiers) wanted=verifiers==0.4.0 ;;
esac
"${PYTHON:-python3}" -m venv "$2"
"$2/bin/pip" install --quiet --no-compile "$wanted"
