#!/bin/sh
exec iff-fcu server "$(dirname "$0")"
