"""A weight format as the struct that kernels/packed_codes.cuh takes."""

from adamk.artifact.formats import WeightFormat
from adamk.passes.codegen.symbols import constants, type_name


def format_name(form: WeightFormat) -> str:
    return type_name(str(form), "")


def format_struct(form: WeightFormat) -> str:
    """SCALES and ZEROS are offsets in a record. ZEROS is 0 where there are none."""
    fields = constants(
        BITS=form.bits,
        FLOATING=form.codes == "fp8",
        SCALE_COLUMNS=form.scale_columns,
        SCALE_BYTES=form.bytes_per_scale,
        SCALES=form.code_bytes,
        ZEROS=form.zero_bytes and form.code_bytes + form.scale_bytes,
        RECORD_BYTES=form.record_bytes,
    )
    scale = "" if form.scale_type == "fp32" else f"using Scale = {form.scale_type.capitalize()}; "
    return f"struct {format_name(form)} {{ {scale}{fields} }};"
