"builtin.module"() ({
  %0 = "adamk.weight"() <{tensor = "model.embed_tokens.weight"}> : () -> tensor<203x64xbf16>
  %model.embed_tokens = "adamk.embedding"(%0) <{label = "model.embed_tokens"}> : (tensor<203x64xbf16>) -> tensor<?x64xbf16>
  %layers = "adamk.loop"(%model.embed_tokens) <{layers = 2 : i64}> ({
  ^bb0(%hidden: tensor<?x64xbf16>):
    %1 = "adamk.weight"() <{tensor = "model.layers.{layer}.input_layernorm.weight"}> : () -> tensor<64xbf16>
    %input_layernorm = "adamk.rms_norm"(%hidden, %1) <{label = "input_layernorm", eps = 1.0e-06 : f64}> : (tensor<?x64xbf16>, tensor<64xbf16>) -> tensor<?x64xbf16>
    %2 = "adamk.weight"() <{tensor = "model.layers.{layer}.self_attn.q_proj.weight"}> : () -> tensor<128x64xbf16>
    %self_attn.q_proj = "adamk.linear"(%input_layernorm, %2) <{label = "self_attn.q_proj"}> : (tensor<?x64xbf16>, tensor<128x64xbf16>) -> tensor<?x128xbf16>
    %3 = "adamk.weight"() <{tensor = "model.layers.{layer}.self_attn.q_norm.weight"}> : () -> tensor<32xbf16>
    %self_attn.q_norm = "adamk.rms_norm"(%self_attn.q_proj, %3) <{label = "self_attn.q_norm", eps = 1.0e-06 : f64}> : (tensor<?x128xbf16>, tensor<32xbf16>) -> tensor<?x128xbf16>
    %self_attn.q_norm.rope = "adamk.rope"(%self_attn.q_norm) <{label = "self_attn.q_norm.rope", head_dim = 32 : i64, frequencies = array<f64: 1.0, 0.4216965138912201, 0.17782793939113617, 0.07498941570520401, 0.03162277862429619, 0.01333521492779255, 0.005623413249850273, 0.0023713738191872835, 0.0010000000474974513, 0.00042169648804701865, 0.00017782794020604342, 7.498942431993783e-05, 3.162277425872162e-05, 1.333521413471317e-05, 5.62341347176698e-06, 2.3713737391517498e-06>, scale = 1.0 : f64}> : (tensor<?x128xbf16>) -> tensor<?x128xbf16>
    %4 = "adamk.weight"() <{tensor = "model.layers.{layer}.self_attn.k_proj.weight"}> : () -> tensor<64x64xbf16>
    %self_attn.k_proj = "adamk.linear"(%input_layernorm, %4) <{label = "self_attn.k_proj"}> : (tensor<?x64xbf16>, tensor<64x64xbf16>) -> tensor<?x64xbf16>
    %5 = "adamk.weight"() <{tensor = "model.layers.{layer}.self_attn.k_norm.weight"}> : () -> tensor<32xbf16>
    %self_attn.k_norm = "adamk.rms_norm"(%self_attn.k_proj, %5) <{label = "self_attn.k_norm", eps = 1.0e-06 : f64}> : (tensor<?x64xbf16>, tensor<32xbf16>) -> tensor<?x64xbf16>
    %self_attn.k_norm.rope = "adamk.rope"(%self_attn.k_norm) <{label = "self_attn.k_norm.rope", head_dim = 32 : i64, frequencies = array<f64: 1.0, 0.4216965138912201, 0.17782793939113617, 0.07498941570520401, 0.03162277862429619, 0.01333521492779255, 0.005623413249850273, 0.0023713738191872835, 0.0010000000474974513, 0.00042169648804701865, 0.00017782794020604342, 7.498942431993783e-05, 3.162277425872162e-05, 1.333521413471317e-05, 5.62341347176698e-06, 2.3713737391517498e-06>, scale = 1.0 : f64}> : (tensor<?x64xbf16>) -> tensor<?x64xbf16>
    %6 = "adamk.weight"() <{tensor = "model.layers.{layer}.self_attn.v_proj.weight"}> : () -> tensor<64x64xbf16>
    %self_attn.v_proj = "adamk.linear"(%input_layernorm, %6) <{label = "self_attn.v_proj"}> : (tensor<?x64xbf16>, tensor<64x64xbf16>) -> tensor<?x64xbf16>
    %attention = "adamk.attention"(%self_attn.q_norm.rope, %self_attn.k_norm.rope, %self_attn.v_proj) <{label = "attention", heads = 4 : i64, kv_heads = 2 : i64, head_dim = 32 : i64, scale = 0.1767766952966369 : f64, windows = array<i64: 0, 0>}> : (tensor<?x128xbf16>, tensor<?x64xbf16>, tensor<?x64xbf16>) -> tensor<?x128xbf16>
    %7 = "adamk.weight"() <{tensor = "model.layers.{layer}.self_attn.o_proj.weight"}> : () -> tensor<64x128xbf16>
    %self_attn.o_proj = "adamk.linear"(%attention, %7) <{label = "self_attn.o_proj"}> : (tensor<?x128xbf16>, tensor<64x128xbf16>) -> tensor<?x64xbf16>
    %self_attn.o_proj.add = "adamk.add"(%hidden, %self_attn.o_proj) <{label = "self_attn.o_proj.add"}> : (tensor<?x64xbf16>, tensor<?x64xbf16>) -> tensor<?x64xbf16>
    %8 = "adamk.weight"() <{tensor = "model.layers.{layer}.post_attention_layernorm.weight"}> : () -> tensor<64xbf16>
    %post_attention_layernorm = "adamk.rms_norm"(%self_attn.o_proj.add, %8) <{label = "post_attention_layernorm", eps = 1.0e-06 : f64}> : (tensor<?x64xbf16>, tensor<64xbf16>) -> tensor<?x64xbf16>
    %9 = "adamk.weight"() <{tensor = "model.layers.{layer}.mlp.gate_proj.weight"}> : () -> tensor<96x64xbf16>
    %mlp.gate_proj = "adamk.linear"(%post_attention_layernorm, %9) <{label = "mlp.gate_proj"}> : (tensor<?x64xbf16>, tensor<96x64xbf16>) -> tensor<?x96xbf16>
    %mlp.gate_proj.silu = "adamk.silu"(%mlp.gate_proj) <{label = "mlp.gate_proj.silu"}> : (tensor<?x96xbf16>) -> tensor<?x96xbf16>
    %10 = "adamk.weight"() <{tensor = "model.layers.{layer}.mlp.up_proj.weight"}> : () -> tensor<96x64xbf16>
    %mlp.up_proj = "adamk.linear"(%post_attention_layernorm, %10) <{label = "mlp.up_proj"}> : (tensor<?x64xbf16>, tensor<96x64xbf16>) -> tensor<?x96xbf16>
    %mlp.up_proj.mul = "adamk.mul"(%mlp.gate_proj.silu, %mlp.up_proj) <{label = "mlp.up_proj.mul"}> : (tensor<?x96xbf16>, tensor<?x96xbf16>) -> tensor<?x96xbf16>
    %11 = "adamk.weight"() <{tensor = "model.layers.{layer}.mlp.down_proj.weight"}> : () -> tensor<64x96xbf16>
    %mlp.down_proj = "adamk.linear"(%mlp.up_proj.mul, %11) <{label = "mlp.down_proj"}> : (tensor<?x96xbf16>, tensor<64x96xbf16>) -> tensor<?x64xbf16>
    %mlp.down_proj.add = "adamk.add"(%self_attn.o_proj.add, %mlp.down_proj) <{label = "mlp.down_proj.add"}> : (tensor<?x64xbf16>, tensor<?x64xbf16>) -> tensor<?x64xbf16>
    "adamk.yield"(%mlp.down_proj.add) : (tensor<?x64xbf16>) -> ()
  }) : (tensor<?x64xbf16>) -> tensor<?x64xbf16>
  %1 = "adamk.weight"() <{tensor = "model.norm.weight"}> : () -> tensor<64xbf16>
  %model.norm = "adamk.rms_norm"(%layers, %1) <{label = "model.norm", eps = 1.0e-06 : f64}> : (tensor<?x64xbf16>, tensor<64xbf16>) -> tensor<?x64xbf16>
  %2 = "adamk.weight"() <{tensor = "model.embed_tokens.weight"}> : () -> tensor<203x64xbf16>
  %logits = "adamk.linear"(%model.norm, %2) <{label = "logits"}> : (tensor<?x64xbf16>, tensor<203x64xbf16>) -> tensor<?x203xbf16>
  "adamk.yield"(%logits) : (tensor<?x203xbf16>) -> ()
}) : () -> ()
