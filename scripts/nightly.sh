#!/usr/bin/env bash
# usage: nightly.sh SUITE HISTORY REPORTS [options of gpubench nightly]
set -eu
exec "${GPUBENCH:-gpubench}" nightly "$1" --history "$2" --reports "$3" "${@:4}"
