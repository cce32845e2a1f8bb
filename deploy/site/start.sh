#!/bin/sh
exec iff-fcu site "$(dirname "$0")"
