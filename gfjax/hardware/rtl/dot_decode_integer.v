// An integer or a fixed-point register as a number, whose exponent is 0.
module dot_decode_integer #(
    parameter WIDTH = 8,
    parameter SIGNED = 1,
    parameter FLAGS = 0  // 2 for a register that can hold Inf and NaN: see dot_exact_sum
) (
    input  wire [FLAGS+WIDTH-1:0] code,
    output wire [WIDTH+4:0]       number
);
  wire [WIDTH-1:0] value = code[WIDTH-1:0];
  wire             negative = SIGNED && value[WIDTH-1];
  wire [WIDTH-1:0] magnitude = (value ^ {WIDTH{negative}}) + negative;

  wire [1:0] flags = code >> WIDTH;
  wire       minus_inf = FLAGS && flags[1] != negative;
  wire       plus_inf = FLAGS && flags[0] != negative;
  wire       infinite = plus_inf || minus_inf;
  wire       zero = !infinite && ~|value;
  wire       sign = minus_inf || (negative && !plus_inf);

  assign number = {plus_inf && minus_inf, infinite, zero, sign, 1'b0, magnitude};
endmodule
