// Shifts a significand left until its top bit is set. The exponent's bias grows by 2^STEPS - 1.
module dot_normalise #(
    parameter EXP = 8,
    parameter DIGITS = 32,
    parameter STEPS = 5,  // there are fewer than 2^STEPS leading zeros
    parameter OUT_EXP = 9,
    parameter OUT_DIGITS = DIGITS  // fewer, where the last digits are known to be zero
) (
    input  wire [EXP+DIGITS+3:0]         number,
    output wire [OUT_EXP+OUT_DIGITS+3:0] normal
);
  reg [DIGITS-1:0] significand;
  reg [STEPS-1:0]  stays;
  integer step;
  always @* begin
    significand = number[DIGITS-1:0];
    for (step = STEPS - 1; step >= 0; step = step - 1) begin
      stays[step] = |(significand >> (DIGITS - (1 << step)));
      if (!stays[step]) significand = significand << (1 << step);
    end
  end

  wire [OUT_EXP-1:0] exponent = number[DIGITS+:EXP] + stays;
  assign normal = {number[EXP+DIGITS+:4], exponent, significand[DIGITS-1-:OUT_DIGITS]};
endmodule
