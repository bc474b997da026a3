// A posit's code as a number. The exponent has a bias of 2^(STEPS + ES).
module dot_decode_posit #(
    parameter WIDTH = 16,
    parameter ES = 2,
    // These follow from the two above.
    parameter STEPS = $clog2(WIDTH - 1),
    parameter DIGITS = WIDTH - ES > 3 ? WIDTH - ES - 2 : 1
) (
    input  wire [WIDTH-1:0]           code,
    output wire [STEPS+ES+DIGITS+4:0] number
);
  localparam BODY = WIDTH - 1;
  localparam FIELDS = ES + DIGITS - 1;  // the bits of the exponent and the longest fraction

  wire            sign = code[BODY];
  wire            blank = ~|code[BODY-1:0];
  wire [BODY-1:0] body = (code[BODY-1:0] ^ {BODY{sign}}) + sign;
  wire            above_one = body[BODY-1];

  // Shifts out the rest of the regime, and counts its bits. The bit that ends it stays on top.
  reg [BODY-1:0]  rest;
  reg [STEPS-1:0] run;
  integer step;
  always @* begin
    rest = body << 1;
    for (step = STEPS - 1; step >= 0; step = step - 1) begin
      run[step] = ~|((rest ^ {BODY{above_one}}) >> (BODY - (1 << step)));
      if (run[step]) rest = rest << (1 << step);
    end
  end

  wire [STEPS:0]       regime = {above_one, above_one ? run : ~run};
  wire [FIELDS:0]      fields = {rest[BODY-2:0], {(FIELDS + 1) {1'b0}}} >> BODY;
  wire [STEPS+ES:0]    exponent = (regime << ES) | (fields >> (DIGITS - 1));
  wire [DIGITS-1:0]    leading = !blank << (DIGITS - 1);
  wire [DIGITS-1:0]    significand = leading | (fields & ({DIGITS{1'b1}} >> 1));

  assign number = {blank && sign, 1'b0, blank, sign, exponent, significand};
endmodule
