#!/usr/bin/env bash
# Installs the package outside the checkout, and runs its commands there.
#   check_install.sh PYTHON [wheel] [sdist] [git]
# PYTHON has the dependencies and `build`. Each clean environment borrows only those.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("$1" -c 'import sys; print(sys.executable)')
libraries=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
"$python" -m build --outdir dist "$root" >build.log 2>&1 || { cat build.log; exit 1; }

for kind in "${@:2}"; do
    case $kind in
        wheel) source=$(echo dist/*.whl) ;;
        sdist) source=$(echo dist/*.tar.gz) ;;
        git) source=git+file://$root ;;
    esac
    "$python" -m venv "$kind"
    site=$("$kind/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    # A plain path, so that the checkout's own editable install is not followed.
    echo "$libraries" >"$site/dependencies.pth"
    "$kind/bin/pip" install --quiet --no-deps --ignore-installed "$source"
    test -f "$site/mmext_omni/py.typed"
    test -f "$site/mmext_omni/configs/examples/mmpretrain_resnet18.py"
    if grep -i '^Requires-Dist: mmcv' "$site"/mmext_omni-*/METADATA | grep -v 'extra =='; then
        echo "a hard dependency on mmcv would overwrite a user's own" >&2
        exit 1
    fi

    config=mmext_omni::demo/ratio.py
    "$kind/bin/omni-train" $config --work-dir "$kind/run" --cfg-options train_cfg.max_iters=20 >log
    "$kind/bin/omni-test" $config "$kind/run/iter_20.pth" --work-dir "$kind/run" >log
    grep -q 'accuracy: ' log
    "$kind/bin/omni-export" $config "$kind/run/iter_20.pth" --out "$kind/plain" >log
    test -s "$kind/plain/model.pth"
    "$kind/bin/omni-predict" --help >log
    PORT=$((20000 + $$ % 10000)) "$kind/bin/omni-dist-train" $config 1 --work-dir "$kind/ranks" \
        --cfg-options train_cfg.max_iters=2 >log 2>&1 || { cat log; exit 1; }
    "$kind/bin/omni-check" $config --work-dir "$kind/run" --iter 7 --out "$kind/7.html" >log
    test -s "$kind/7.html"
    "$kind/bin/omni-vis-lr" $config --not-show --save-path "$kind/lr.png" >log
    test -s "$kind/lr.png"
    "$kind/bin/omni-report" "$kind/run" --not-show --save-path "$kind/run.png" >log
    test -s "$kind/run.png"
    echo "$kind: installs and runs"
done
