#!/bin/sh
# Provides Icarus Verilog and Yosys, unless they are on PATH: from conda-forge into the folder $1,
# with links in $1/bin, or else from Debian if this is root.
set -u
folder=$1
missing=
for tool in iverilog yosys; do
    command -v $tool >/dev/null || missing="$missing $tool"
done
[ -z "$missing" ] && exit

# Only these programs are linked, since the environment has a Python of its own.
for client in micromamba mamba conda; do
    command -v $client >/dev/null || continue
    $client create --yes --quiet --prefix "$folder/conda" --override-channels -c conda-forge $missing ||
        continue
    mkdir -p "$folder/bin"
    for program in iverilog vvp yosys; do
        [ -e "$folder/conda/bin/$program" ] && ln -sf "../conda/bin/$program" "$folder/bin"
    done
    exit 0
done

if command -v apt-get >/dev/null && [ "$(id -u)" = 0 ]; then
    apt-get -qq update
    apt-get -qq -o DPkg::Lock::Timeout=600 install --yes --no-install-recommends $missing >/dev/null && exit
fi
echo "Could not install$missing. Use your package manager, as in: sudo apt-get install$missing" >&2
exit 1
