// Rounds a normalised number to a posit's code. It never overflows, and Inf becomes NaR.
module dot_round_posit #(
    parameter EXP = 9,
    parameter DIGITS = 32,
    parameter OFFSET = 0,    // with it, the exponent has no bias
    parameter FIELD = 10,    // bits that hold any such exponent, with its sign
    parameter INFINITE = 0,  // unless 0: from this exponent on, the number counts as Inf
    parameter WIDTH = 16,
    parameter ES = 2,
    parameter MODE = "nearest_even"
) (
    input  wire [EXP+DIGITS+3:0] number,
    output wire [WIDTH-1:0]      code
);
  localparam KEPT = WIDTH + 1;  // the code without its sign, and the guard and sticky bits
  localparam LONG = ES + DIGITS + 1 + KEPT;

  wire              nan, infinite, zero, sign;
  wire [EXP-1:0]    exponent;
  wire [DIGITS-1:0] significand;
  assign {nan, infinite, zero, sign, exponent, significand} = number;

  wire signed [FIELD-1:0] power = exponent + OFFSET;
  wire signed [FIELD-1:0] regime = power >>> ES;
  wire                    above_one = !power[FIELD-1];
  wire [FIELD-1:0]        run = above_one ? regime : ~regime;

  // The shortest regime, the exponent's last bits and the fraction; then the rest of the regime.
  wire [LONG-1:0] head = {above_one, !above_one} << (LONG - 2);
  wire [LONG-1:0] middle = $unsigned(power) << (LONG - ES);
  wire [LONG-1:0] tail = (significand & ({DIGITS{1'b1}} >> 1)) << KEPT;
  wire [LONG-1:0] fields = head | (middle >> 2) | tail;
  wire [KEPT-1:0] kept;
  dot_shift_sticky #(.WIDTH(KEPT), .DISTANCE(FIELD)) lengthen (
      .value({fields[LONG-1-:KEPT-1], |fields[LONG-KEPT:0]}), .distance(run), .shifted(kept)
  );
  wire [WIDTH-2:0] ones = ~({(WIDTH - 1) {1'b1}} >> run);
  wire [WIDTH-2:0] cut = kept[KEPT-1:2] | (above_one ? ones : 1'b0);

  wire up;
  dot_round_up #(.MODE(MODE)) decide (
      .sign(sign), .odd(cut[0]), .guard(kept[1]), .sticky(kept[0]), .up(up)
  );
  wire             nearest = MODE == "nearest_even" || MODE == "nearest_away";
  wire             grows = (up && ~&cut) || (nearest && ~|cut);
  wire [WIDTH-1:0] signed_code = ({1'b0, cut} ^ {WIDTH{sign}}) + (grows ^ sign);

  wire is_nar = nan || infinite || (INFINITE != 0 && !zero && power >= INFINITE);
  assign code = {is_nar, {(WIDTH - 1) {1'b0}}} | (signed_code & {WIDTH{!is_nar && !zero}});
endmodule
