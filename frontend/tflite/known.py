"""What rabbet knows of the format: fields, enum values and operator versions. Anything else is refused.

The installed schema may be newer than these lists, so being in the schema does not make a field known.
"""

SCHEMA_VERSION = 3

_ACTIVATION, _ASYMMETRIC = "fused_activation_function", "asymmetric_quantize_inputs"
_WINDOW = f"padding stride_w stride_h {_ACTIVATION}"
_DILATION = "dilation_w_factor dilation_h_factor"
_CELL = f"{_ACTIVATION} cell_clip proj_clip {_ASYMMETRIC}"

# The tables that make up a model, with their fields.
_STRUCTURE = {
    "Model": "version operator_codes subgraphs description buffers metadata_buffer metadata signature_defs "
    "external_buffer_groups external_buffers",
    "SubGraph": "tensors inputs outputs operators name debug_metadata_index",
    "OperatorCode": "deprecated_builtin_code custom_code version builtin_code",
    "Operator": "opcode_index inputs outputs builtin_options_type builtin_options custom_options custom_options_format "
    "mutating_variable_inputs intermediates large_custom_options_offset large_custom_options_size "
    "builtin_options2_type builtin_options2 debug_metadata_index",
    "Tensor": "shape type buffer name quantization is_variable sparsity shape_signature has_rank variant_tensors "
    "external_buffer",
    "QuantizationParameters": "min max scale zero_point details_type details quantized_dimension",
    "BlockwiseQuantization": "scales zero_points block_size block_shape",
    "SparsityParameters": "traversal_order block_map dim_metadata",
    "DimensionMetadata": "format dense_size array_segments_type array_segments array_indices_type array_indices",
    "Int32Vector": "values",
    "Uint16Vector": "values",
    "Uint8Vector": "values",
    "Buffer": "data offset size",
    "ExternalBuffer": "id group offset length packing",
    "ExternalBufferGroup": "name",
    "SignatureDef": "inputs outputs signature_key subgraph_index",
    "TensorMap": "name tensor_index",
    "Metadata": "name buffer",
}

# Each table of options that has fields, less "Options" in its name: the operators that take it, and its fields.
_OPTIONS = {
    "Add": ("ADD", f"{_ACTIVATION} pot_scale_int16"),
    "ArgMax": ("ARG_MAX", "output_type"),
    "ArgMin": ("ARG_MIN", "output_type"),
    "BatchMatMul": ("BATCH_MATMUL", f"adj_x adj_y {_ASYMMETRIC}"),
    "BidirectionalSequenceLSTM": ("BIDIRECTIONAL_SEQUENCE_LSTM", f"{_CELL} merge_outputs time_major"),
    "BidirectionalSequenceRNN": ("BIDIRECTIONAL_SEQUENCE_RNN", f"{_ACTIVATION} {_ASYMMETRIC} merge_outputs time_major"),
    "Bucketize": ("BUCKETIZE", "boundaries"),
    "CallOnce": ("CALL_ONCE", "init_subgraph_index"),
    "Cast": ("CAST", "in_data_type out_data_type"),
    "Concatenation": ("CONCATENATION", f"axis {_ACTIVATION}"),
    "Conv2D": ("CONV_2D", f"{_WINDOW} {_DILATION} quantized_bias_type"),
    "Conv3D": ("CONV_3D CONV_3D_TRANSPOSE", f"{_WINDOW} {_DILATION} stride_d dilation_d_factor"),
    "Cumsum": ("CUMSUM", "exclusive reverse"),
    "DepthToSpace": ("DEPTH_TO_SPACE", "block_size"),
    "DepthwiseConv2D": ("DEPTHWISE_CONV_2D", f"{_WINDOW} {_DILATION} depth_multiplier"),
    "Div": ("DIV", _ACTIVATION),
    "FakeQuant": ("FAKE_QUANT", "min max num_bits narrow_range"),
    "FullyConnected": (
        "FULLY_CONNECTED",
        f"{_ACTIVATION} {_ASYMMETRIC} weights_format keep_num_dims quantized_bias_type",
    ),
    "Gather": ("GATHER", "axis batch_dims"),
    "Gelu": ("GELU", "approximate"),
    "If": ("IF", "then_subgraph_index else_subgraph_index"),
    "L2Norm": ("L2_NORMALIZATION", _ACTIVATION),
    "LeakyRelu": ("LEAKY_RELU", "alpha"),
    "LocalResponseNormalization": ("LOCAL_RESPONSE_NORMALIZATION", "radius bias alpha beta"),
    "LSTM": ("LSTM", f"{_CELL} kernel_type"),
    "MirrorPad": ("MIRROR_PAD", "mode"),
    "Mul": ("MUL", _ACTIVATION),
    "OneHot": ("ONE_HOT", "axis"),
    "Pack": ("PACK", "values_count axis"),
    "Pool2D": ("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D", f"{_WINDOW} filter_width filter_height"),
    "Random": ("RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL", "seed seed2"),
    "Reducer": ("SUM MEAN REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL", "keep_dims"),
    "ReduceWindow": ("REDUCE_WINDOW", "reduce_function"),
    "Reshape": ("RESHAPE", "new_shape"),
    "ResizeBilinear": ("RESIZE_BILINEAR", "align_corners half_pixel_centers"),
    "ResizeNearestNeighbor": ("RESIZE_NEAREST_NEIGHBOR", "align_corners half_pixel_centers"),
    "ReverseSequence": ("REVERSE_SEQUENCE", "seq_dim batch_dim"),
    "RNN": ("RNN", f"{_ACTIVATION} {_ASYMMETRIC}"),
    "SequenceRNN": ("UNIDIRECTIONAL_SEQUENCE_RNN", f"{_ACTIVATION} {_ASYMMETRIC} time_major"),
    "Shape": ("SHAPE", "out_type"),
    "Softmax": ("SOFTMAX", "beta"),
    "SpaceToDepth": ("SPACE_TO_DEPTH", "block_size"),
    "SparseToDense": ("SPARSE_TO_DENSE", "validate_indices"),
    "Split": ("SPLIT", "num_splits"),
    "SplitV": ("SPLIT_V", "num_splits"),
    "Squeeze": ("SQUEEZE", "squeeze_dims"),
    "StablehloCase": ("STABLEHLO_CASE", "branch_subgraph_indices"),
    "StableHLOComposite": (
        "STABLEHLO_COMPOSITE",
        "name decomposition_subgraph_index composite_attributes composite_attributes_format version",
    ),
    "StablehloGather": (
        "STABLEHLO_GATHER",
        "offset_dims collapsed_slice_dims start_index_map index_vector_dim slice_sizes indices_are_sorted",
    ),
    "StablehloPad": ("STABLEHLO_PAD", "edge_padding_low edge_padding_high interior_padding"),
    "StablehloReduceWindow": (
        "STABLEHLO_REDUCE_WINDOW",
        "window_dimensions window_strides base_dilations window_dilations padding body_subgraph_index",
    ),
    "StablehloRngBitGenerator": ("STABLEHLO_RNG_BIT_GENERATOR", "algorithm"),
    "StablehloScatter": (
        "STABLEHLO_SCATTER",
        "indices_are_sorted update_window_dims inserted_window_dims scatter_dims_to_operand_dims index_vector_dim "
        "unique_indices update_computation_subgraph_index",
    ),
    "StridedSlice": ("STRIDED_SLICE", "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset"),
    "Sub": ("SUB", f"{_ACTIVATION} pot_scale_int16"),
    "SVDF": ("SVDF", f"rank {_ACTIVATION} {_ASYMMETRIC}"),
    "TransposeConv": ("TRANSPOSE_CONV", f"{_WINDOW} quantized_bias_type"),
    "UnidirectionalSequenceLSTM": ("UNIDIRECTIONAL_SEQUENCE_LSTM", f"{_CELL} time_major diagonal_recurrent_tensors"),
    "Unique": ("UNIQUE", "idx_out_type"),
    "Unpack": ("UNPACK", "num axis"),
    "VarHandle": ("VAR_HANDLE", "container shared_name"),
    "While": ("WHILE", "cond_subgraph_index body_subgraph_index"),
}

FIELDS = {table: frozenset(fields.split()) for table, fields in _STRUCTURE.items()} | {
    f"{table}Options": frozenset(fields.split()) for table, (_, fields) in _OPTIONS.items()
}
"""The known fields of each table."""

OPTIONS_TABLES = {op: f"{table}Options" for table, (ops, _) in _OPTIONS.items() for op in ops.split()}
"""The table of each builtin operator that has options."""

ENUM_VALUES = {
    _ACTIVATION: range(6),
    "algorithm": range(3),
    "kernel_type": range(2),
    "mode": range(2),
    "padding": range(2),
    "reduce_function": range(1, 7),
    "weights_format": range(2),
    # These are tensor types: 2 is INT32, 4 is INT64, and 0 stands for none.
    **dict.fromkeys(["quantized_bias_type", "output_type", "out_type", "idx_out_type"], (0, 2, 4)),
}
"""The known values of the options that are enums."""

CUSTOM_OPTIONS = {
    "TFLite_Detection_PostProcess": {
        "max_detections", "max_classes_per_detection", "detections_per_class", "num_classes", "use_regular_nms",
        "nms_score_threshold", "nms_iou_threshold", "y_scale", "x_scale", "h_scale", "w_scale",
    },
    "aeq.hadamard_rotation": {"hadamard_size", "random_binary_vector"},
    **{
        op: {"ksize", "strides", "padding", "data_format", "T"}
        for op in ("AveragePool3D", "AVERAGE_POOL_3D", "MaxPool3D", "MAX_POOL_3D")
    },
}  # fmt: skip
"""The known keys of the custom operators whose options are a FlexBuffers map."""

_VERSIONS = {
    2: "COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG LOG_SOFTMAX RANGE "
    "REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE SQUEEZE SUM WHERE",
    3: "ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN FLOOR_DIV GELU GREATER "
    "GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU RELU6 RNN RSQRT "
    "SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2 UNIDIRECTIONAL_SEQUENCE_RNN",
    4: "BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT "
    "SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
    5: "ABS BATCH_MATMUL BROADCAST_TO EQUAL FILL PACK SPLIT SUB TRANSPOSE_CONV",
    6: "ADD DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP GATHER_ND PAD PADV2 QUANTIZE UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    17: "FULLY_CONNECTED",
}

NEWEST_VERSIONS = {op: version for version, ops in _VERSIONS.items() for op in ops.split()}
"""The newest known version of each operator that has more than one. They are those of LiteRT 2.4."""
