#!/usr/bin/env bash
# Runs playtune on an offline GPU machine whose Python has torch, Triton and transformers 5.17.
#
# On a machine with a network, write offline/packages.tar.xz (for Python 3.12 by default):
#   bash eval/offline.sh pack [PYTHON_VERSION]
# On the offline machine, use this script in place of run.sh:
#   bash eval/offline.sh COMMAND ...
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
archive=$root/offline/packages.tar.xz
python=${PLAYTUNE_PYTHON:-python3}

fail() {
    echo "Error: $*" >&2
    exit 2
}

# Each process works in its own folder, and then renames its result into place. Concurrent commands
# therefore need no lock, and a killed command leaves nothing that looks like a finished result.
make_draft() {
    mkdir -p "$root/offline" && draft=$(mktemp -d "$root/offline/draft-XXXXXX") ||
        fail "$root/offline cannot be written. Copy the checkout to a writable folder."
    trap 'rm -rf "$draft"' EXIT
}

# shellcheck disable=SC2046  # Each pinned requirement must become a separate argument.
pack() {
    make_draft
    local install=("$python" -m pip install --quiet --no-compile --no-warn-conflicts --target "$draft/packages")
    install+=(--python-version "$1" --only-binary :all:)
    install+=(--platform manylinux2014_x86_64 --platform manylinux_2_24_x86_64)
    "${install[@]}" --no-deps dill==0.4.1 multiprocess==0.70.19 \
        $(grep -hE '^(trl|peft|datasets|accelerate|unsloth|bitsandbytes)' "$root"/requirements{,-cpu}.txt | tr -d '\r')
    "${install[@]}" $(grep -E '^(pydantic|beautifulsoup4|openpyxl)' "$root/requirements-cpu.txt" | tr -d '\r')
    # Remove Unsloth's web application (most of its wheel) and the unneeded builds of bitsandbytes.
    rm -rf "$draft"/packages/{studio,unsloth_cli,bin,bitsandbytes/lib*_{rocm,xpu,cuda11}*}
    tar -cJf "$draft/archive" -C "$draft/packages" .
    mv "$draft/archive" "$archive"
    echo "Wrote $archive ($(du -h "$archive" | cut -f1)). Copy this checkout to the offline machine, and run:"
    echo "  bash eval/offline.sh survey --json survey.json"
}

unpack() (
    make_draft
    mkdir "$draft/packages"
    tar -xJf "$archive" -C "$draft/packages" ||
        fail "$archive could not be unpacked. If the disk is not full, copy it again."
    # The move also fails if another process has unpacked the archive first, which is harmless.
    mv -T "$draft/packages" "$packages" 2>/dev/null || [[ -d $packages ]] ||
        fail "$packages cannot be created. Delete the file at that path."
)

if [[ ${1:-} == pack ]]; then
    pack "${2:-3.12}"
    exit
fi
[[ -f $archive ]] || fail "There is no $archive. On a machine with a network, run: bash eval/offline.sh pack"
packages=$root/offline/packages-$(cksum <"$archive" | cut -d' ' -f1)
[[ -d $packages ]] || unpack
export PYTHONPATH=$root/src:$packages${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
"$python" -c 'import pydantic_core' 2>/dev/null ||
    fail "The archive was not packed for $("$python" -V). Pack it again for that version."
exec "$python" -P -m playtune "$@"
